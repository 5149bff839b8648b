"""What the benchmarks share: the model shapes, devinterp's bare loop, and measuring in a fresh process."""

import contextlib
import io
import multiprocessing
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from devinterp.optim import SGMCMC
from devinterp.slt.lm_loss import compute_per_token_loss
from devinterp.slt.sampler import sample_single_chain

from unlearn_lab.models.fast import kernels
from unlearn_lab.models.load import tinystories_config

WIDTHS = {"1M": 64, "8M": 256, "28M": 512}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tinystories(shape, rows, tokens):
    """A model of the published shape, with 50,257 words and random weights, and random rows for it."""
    torch.manual_seed(0)
    model = transformers.GPTNeoForCausalLM(tinystories_config(8, WIDTHS[shape], 16)).eval().to(DEVICE)
    model.config.use_cache = False
    return model, [{"input_ids": row} for row in torch.randint(model.config.vocab_size, (rows, tokens))]


def devinterp_chain(model, rows, names, sampler, callback, seed=None):
    """One chain by devinterp's own loop, loss and optimizer, with no observables and nothing written."""
    with contextlib.redirect_stderr(io.StringIO()):
        sample_single_chain(
            model,
            rows,
            lambda network, data: (compute_per_token_loss(network, data["input_ids"]), {}),
            dict.fromkeys(names),
            num_draws=sampler.draws,
            sampling_method=SGMCMC.sgld,
            sampling_method_kwargs={
                "lr": sampler.step_size,
                "nbeta": sampler.n_beta,
                "localization": sampler.localization,
            },
            callbacks=[callback],
            batch_size=sampler.batch_size,
            seed=seed,
            dataloader_seed=seed,
            shuffle=seed is not None,
            device=DEVICE,
        )


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def isolated(function, *arguments):
    """The function's result in a new process, and that process's peak memory in GB (Linux; on a GPU, the GPU's)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function, *arguments):
    result = function(*arguments)
    if DEVICE == "cuda":
        return result, torch.cuda.max_memory_allocated() / 2**30
    return result, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def matmul_rate():
    """The best float32 rate of either library."""
    a, best = torch.randn(2048, 2048, device=DEVICE), 0
    for product in (torch.nn.functional.linear, kernels.linear) * 8:
        start = now()
        product(a, a)
        best = max(best, 2 * len(a) ** 3 / (now() - start))
    return best


def hardware():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = torch.cuda.get_device_name() if DEVICE == "cuda" else name[1] if name else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
