"""A dry run reads no weights, and says what a job needs. benchmarks/footprint.py checks its figures."""

import re

import tiny
import transformers

from unlearn_lab import run


def llama_8b(folder):
    """Its config, with a tokenizer and no weights."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, dtype="bfloat16").save_pretrained(folder)
    (folder / "model.safetensors").unlink()


def test_a_model_that_does_not_fit_gets_settings_under_which_it_does(tmp_path, capfd):
    job = [*tiny.own_text(tmp_path), "model=hf", "hydra/launcher=slurm", "trainer.device=cuda", "trainer.memory_gb=40"]
    job += ["hydra.launcher.gpus_per_node=8", "--dry-run"]
    llama_8b(tmp_path / "model")

    def said(*more):
        assert tiny.command(*job, *more) == 0
        out = capfd.readouterr().out
        return out, *map(float, re.search(r"on cuda:0.*about ([\d.]+) GB.* ([\d.]+) GB of disk", out).groups())

    out, peak, disk = said()
    assert 16 * 8e9 < peak * 2**30 < 20 * 8e9  # float32 weights, their gradients and AdamW's two moments
    assert disk * 2**30 > 3 * 16e9
    promised, settings = re.search(r"does not fit in 40.0 GB. It would take ([\d.]+) GB with: (.*)", out).groups()
    out, peak, disk = said(*settings.split())
    assert ("does not fit" in out, peak) == (False, float(promised))
    assert "anchored.when=ends" not in said("llc.when=ends", "anchored.when=never")[0]
    out, peak, disk = said("method=ssd")
    assert (peak * 2**30 > 16 * 8e9, "unlearn.lora_rank" in out) == (True, False)
    assert not (tmp_path / "out").exists()


def test_a_dry_run_knows_the_stored_stages_until_the_models_files_change(tmp_path, capfd, monkeypatch):
    run(job := [*tiny.own_text(tmp_path), "verdict.tests=[]"])
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    for expected in ("0 stages to compute", "3 stages to compute"):
        assert tiny.command(*job, "--dry-run") == 0
        assert expected in capfd.readouterr().out
        tiny.save_language_model(tmp_path / "model", seed=1)
