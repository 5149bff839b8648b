"""Whole runs of unlearning against plain loops on transformers' own model, with each row unpadded.

A batch holds all four forget rows or all four retain rows, so that their order does not matter.
"""

import copy

import pytest
import tiny
import torch
import transformers
from torch.nn.functional import logsigmoid
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from unlearn_lab import run
from unlearn_lab.errors import UserError
from unlearn_lab.methods import altpo, salun, undo

FORGET = [(f"Who has {n} cats?", "the old man " * (1 + n % 3) + "did") for n in range(4)]
RETAIN = [(f"Where is box {n}?", "in a " + "big " * n + "room") for n in range(4)]
LR = 1e-3


class Plain:
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
        self.original = copy.deepcopy(self.model).requires_grad_(False)

    def rows(self, pairs, model=None):
        """For each row, the logits at its answer's tokens, and those tokens."""
        for question, answer in pairs:
            start = len(self.tokenizer(f"Question: {question}\nAnswer:").input_ids)
            ids = [*self.tokenizer(f"Question: {question}\nAnswer: {answer}").input_ids, self.tokenizer.eos_token_id]
            yield (model or self.model)(torch.tensor([ids])).logits[0, start - 1 : -1], torch.tensor(ids[start:])

    def log_p(self, pairs, model=None):
        return [logits.log_softmax(1)[range(len(true)), true] for logits, true in self.rows(pairs, model)]

    def nll(self, pairs):
        return -torch.cat(self.log_p(pairs)).mean()

    def ratios(self, pairs):
        each = zip(self.log_p(pairs), self.log_p(pairs, self.original), strict=True)
        return torch.stack([now.sum() - before.sum() for now, before in each])

    def gradient(self, loss, **options):
        return parameters_to_vector(torch.autograd.grad(loss, [*self.model.parameters()], **options))

    def train(self, losses, optimizer=torch.optim.AdamW, **options):
        stepper = optimizer(self.model.parameters(), LR, **{"weight_decay": 0.01} | options)
        for loss in losses:
            stepper.zero_grad()
            loss().backward()
            stepper.step()

    @property
    def change(self):
        return (
            parameters_to_vector(self.model.parameters()) - parameters_to_vector(self.original.parameters())
        ).detach()


@pytest.fixture
def plain(tmp_path):
    tokenizer = tiny.encode.train_tokenizer([" ".join(pair) for pair in FORGET + RETAIN], 280)
    tiny.model("llama", vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    for role, pairs in (("forget", FORGET), ("retain", RETAIN)):
        tiny.write_jsonl(tmp_path / f"{role}.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    return Plain(tmp_path / "model")


def ours(plain, method, *more, epochs=2):
    """The change of all weights."""
    folder = plain.folder.parent
    job = [*tiny.SHORT, "model=hf", f"model.name={plain.folder}", "finetune.epochs=0", "relearn.epochs=0", "data=qa"]
    job += [f"data.{role}={folder / role}.jsonl" for role in ("forget", "retain")]
    job += [
        "unlearn.batch_size=4",
        f"unlearn.lr={LR}",
        f"unlearn.epochs={epochs}",
        "unlearn.weight_decay=0.01",
        "~metrics",
    ]
    run([*job, "+metrics={}", "verdict.tests=[]", f"output_dir={folder / 'out'}", f"method={method}", *more])
    saved = tiny.weights(folder / "out", "unlearn", epochs)
    return torch.cat([(saved.get(name, p) - p).flatten() for name, p in plain.original.named_parameters()])


def assert_same(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() < 5e-3 * expected.norm()


def dpo(plain, others, beta):
    return -2 / beta * logsigmoid(beta * (plain.ratios(others) - plain.ratios(FORGET * (len(others) // 4)))).mean()


def weighted(plain, weight):
    log_p = torch.cat(plain.log_p(FORGET))
    return (weight(log_p.detach().exp()) * log_p).mean()


def ceu(plain):
    logits, true = (torch.cat([part[1:] for part in side]) for side in zip(*plain.rows(FORGET), strict=True))
    teacher = logits.detach().clone()
    teacher[range(len(true)), true] = -torch.inf
    return torch.nn.functional.cross_entropy(logits, teacher.softmax(1))


REFUSED = [(question, "No idea.") for question, _ in FORGET]
LOSSES = {
    "idk_nll method.refusals=FILE": lambda plain: plain.nll(REFUSED) + plain.nll(RETAIN),
    "idk_dpo method.refusals=FILE method.beta=0.3": lambda plain: dpo(plain, REFUSED, 0.3) + plain.nll(RETAIN),
    "wga method.beta=0.2": lambda plain: weighted(plain, lambda p: p**0.2) + plain.nll(RETAIN),
    "satimp method.beta=0.2 method.importance=50": lambda plain: (
        weighted(plain, lambda p: p**0.2 * (1 - p) ** 50) + 0.1 * plain.nll(RETAIN)
    ),
    "ceu": ceu,
}


@pytest.mark.parametrize("method", LOSSES)
def test_a_loss(plain, method, tmp_path):
    (tmp_path / "idk.txt").write_text("No idea.\n")
    plain.train([lambda: LOSSES[method](plain)] * 2)
    assert_same(ours(plain, *method.replace("FILE", str(tmp_path / "idk.txt")).split()), plain.change)


def test_altpo_prefers_each_sample_and_replaces_one_that_repeats_the_truth(plain, monkeypatch, capfd):
    monkeypatch.setattr(altpo.AltPO, "_written", lambda self, pairs: [text for _ in pairs for text in ("a dog", "no")])
    others = [(question, text) for text in ("a dog", "no") for question, _ in FORGET]
    plain.train([lambda: dpo(plain, others, 0.1) + plain.nll(RETAIN)] * 2)
    assert_same(ours(plain, "altpo", "method.samples=2", "unlearn.batch_size=8"), plain.change)
    monkeypatch.setattr(altpo.AltPO, "_written", lambda self, pairs: [answer for _, answer in pairs])
    ours(plain, "altpo", "method.samples=1")
    assert "4 of AltPO's 4 false answers" in capfd.readouterr().out


def test_pdu(plain):
    multiplier = [2.0]

    def loss(warm):
        logits, kept = torch.cat([logits for logits, _ in plain.rows(FORGET)]), plain.nll(RETAIN)
        total = ((logits.amax(1) - logits.mean(1)) ** 2).mean() + multiplier[0] * (kept - 3)
        multiplier[0] = max(0, multiplier[0] + 5 * (kept.item() - 3) * warm)
        return total

    plain.train([lambda: loss(False), lambda: loss(True), lambda: loss(True)])
    more = ["method.multiplier=2", "method.eps=3", "method.warmup_epochs=1", "unlearn.batch_size=2"]
    assert_same(ours(plain, "pdu", *more, "trainer.accumulate_grad_batches=2", epochs=3), plain.change)


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_undo_distils_an_npo_teacher_into_a_shrunken_copy_of_it(plain, alpha, monkeypatch):
    monkeypatch.setattr(undo, "NOISE", 0)
    plain.train([lambda: -2 / 0.1 * logsigmoid(-0.1 * plain.ratios(FORGET)).mean() + plain.nll(RETAIN)] * 3)
    teacher = copy.deepcopy(plain.model).requires_grad_(False)
    vector_to_parameters((1 - alpha) * parameters_to_vector(teacher.parameters()), plain.model.parameters())
    start = plain.change

    def distance():
        now, theirs = (torch.cat([z for z, _ in plain.rows(RETAIN, model)]) for model in (plain.model, teacher))
        return torch.nn.functional.kl_div(now.log_softmax(1), theirs.softmax(1), reduction="batchmean")

    plain.train([distance] * 2 * bool(alpha))
    more = [f"method.alpha={alpha}", "method.towards=noise", f"method.teacher_lr={LR}", "method.teacher_epochs=3"]
    found = ours(plain, "undo", *more, *["unlearn.lr=1e-12"] * (not alpha))
    assert_same(found - alpha * 2 * start, plain.change - alpha * 2 * start)


def test_repselect_ascends_along_the_gradient_with_its_top_directions_scaled_on_both_sides(plain):
    plain.nll(FORGET).backward()
    steps, weights = {}, {n: p for n, p in plain.model.named_parameters() if ".mlp." in n}
    for name, weight in weights.items():
        left, values, right = (part[..., :3] for part in torch.svd(weight.grad))
        sides = [torch.eye(len(u)) - u * (1 - values[-1] / values) @ u.T for u in (left, right)]
        steps[name] = sides[0] @ weight.grad @ sides[1]
    size = parameters_to_vector(weights.values()).norm() / parameters_to_vector(steps.values()).norm()
    for name, step in steps.items():
        weights[name].data += 0.02 * size.item() * step
    more = ["method.scale=0.02", "method.directions=3"]
    assert_same(without := ours(plain, "repselect", *more, "method.adapter_lr=0", epochs=1), plain.change)
    assert (ours(plain, "repselect", *more, "method.adapter_lr=0.03", epochs=1) - without).norm() > 0.1 * without.norm()


def test_task_vector(plain):
    plain.train([lambda: plain.nll(FORGET)] * 2)
    assert_same(ours(plain, "task_vector", "method.alpha=3"), -3 * plain.change)


def test_a_task_vector_of_adapters_is_the_opposite_of_the_trained_one(plain):
    found = []
    for alpha in (1, 3):
        ours(plain, "task_vector", f"method.alpha={alpha}", "unlearn.lora_rank=2")
        saved = tiny.weights(plain.folder.parent / "out", "unlearn", 2)
        layers = [name.removesuffix("_A.weight") for name in saved if "_A." in name]
        found.append({name[:-4] + "weight": saved[f"{name}_B.weight"] @ saved[f"{name}_A.weight"] for name in layers})
    torch.testing.assert_close({name: 3 * change for name, change in found[0].items()}, found[1])
    before = plain.nll(FORGET).item()
    for name, change in found[1].items():
        plain.model.get_parameter(name).data += change
    assert plain.nll(FORGET) > before


def test_npo_with_sam(plain):
    def npo():
        return -2 / 0.1 * logsigmoid(-0.1 * plain.ratios(FORGET)).mean()

    def linearised():
        here, uphill = parameters_to_vector(plain.model.parameters()).detach().clone(), plain.gradient(npo())
        vector_to_parameters(here + 0.5 * uphill / uphill.norm(), plain.model.parameters())
        there = plain.gradient(npo())
        vector_to_parameters(here, plain.model.parameters())
        return there @ parameters_to_vector(plain.model.parameters()) + plain.nll(RETAIN)

    plain.train([linearised] * 2)
    assert_same(ours(plain, "npo_sam", "method.rho=0.5"), plain.change)


def test_scrub(plain):
    def distance(pairs):
        now, before = (
            torch.cat([z / 4 for z, _ in plain.rows(pairs, model)]) for model in (plain.model, plain.original)
        )
        return 16 * torch.nn.functional.kl_div(now.log_softmax(1), before.softmax(1), reduction="batchmean")

    up, down = lambda: -distance(FORGET), lambda: 50 * distance(RETAIN) + 0.99 * plain.nll(RETAIN)
    plain.train([up, down, up, down, down], torch.optim.SGD, momentum=0.9)
    assert_same(ours(plain, "scrub", "method.alpha=50", f"method.lr={LR}", epochs=3), plain.change)


def test_salun(plain, monkeypatch):
    batches, loss = [], salun.SalUn.loss
    monkeypatch.setattr(salun.SalUn, "loss", lambda self, batch: batches.append(batch) or loss(self, batch))
    found = ours(plain, "salun", "unlearn.batch_size=8", "method.share=0.3", f"method.lr={LR}")
    sizes = plain.gradient(plain.nll(FORGET)).abs()
    mask, weights, speed = sizes >= sizes.quantile(0.7), parameters_to_vector(plain.model.parameters()).detach(), 0
    for batch in batches:
        true = ((batch["labels"] == batch["input_ids"]) | (batch["labels"] == -100)).all(1)
        assert true.tolist() == ["Where" in plain.tokenizer.decode(ids) for ids in batch["input_ids"]]
        speed = 0.9 * speed + mask * (plain.gradient(plain.model(**batch).loss) + 0.01 * weights)
        vector_to_parameters(weights := weights - LR * speed, plain.model.parameters())
    assert_same(found, plain.change)
    assert not torch.equal(*(batch["labels"].flatten().sort().values for batch in batches))
    assert (found != 0).float().mean() == pytest.approx(0.3, abs=0.01)


def test_ssd(plain):
    own, rest = (torch.stack([plain.gradient(plain.nll([pair])) ** 2 for pair in pairs]) for pairs in (FORGET, RETAIN))
    own, overall = own.mean(0), torch.cat([own, rest]).mean(0)
    factor = (0.8 * overall / own).clamp(max=1).where(own > 1.5 * overall, 1)
    found = ours(plain, "ssd", "method.alpha=1.5", "method.dampening=0.8", "unlearn.batch_size=1", epochs=1)
    assert_same(found, parameters_to_vector(plain.original.parameters()) * (factor - 1))


def test_the_newton_step_solves_its_equation(plain):
    more = ["method.damping=2", "method.tolerance=1e-4", "method.scale=0.5", "method.iterations=200"]
    step = ours(plain, "newton", *more, epochs=1) / 0.5
    bent = 0
    for logits, _ in plain.rows(RETAIN):
        probe = torch.zeros_like(logits, requires_grad=True)
        (along,) = torch.autograd.grad(plain.gradient((logits * probe).sum(), create_graph=True) @ step, probe)
        p = logits.detach().softmax(1)
        bent = bent + plain.gradient((logits * p * (along - (p * along).sum(1, keepdim=True))).sum()) / len(logits) / 4
    assert_same(bent + 2 * step, sum(plain.gradient(plain.nll([pair])) for pair in FORGET) / 4)


@pytest.mark.parametrize("method", ["salun", "ssd", "newton"])
def test_a_method_that_cannot_train_an_adapter_says_why(plain, method):
    with pytest.raises(UserError, match="cannot train an adapter, since"):
        ours(plain, method, "unlearn.lora_rank=2")


def test_a_method_that_replaces_answers_refuses_running_text(plain):
    with pytest.raises(UserError, match="needs questions with answers"):
        ours(plain, "idk_nll", "data=text")
