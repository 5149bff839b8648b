"""Lists the settings added since the first release, so that adding one changes no store key or folder name."""

from collections.abc import Mapping
from typing import Any

_OF_TOFU = {"retain": "retain", "real_authors": "real_authors", "world_facts": "world_facts"}
# Each added setting, with the value at which it is left out of store keys and folder names. A method's argument is
# listed under its class, as in "unlearn_lab.methods.npo.NPO.gamma".
ADDED: dict[str, Any] = {
    "anchored.batch_tokens": 256,
    "anchored.chains": 4,
    "anchored.draws": 6,
    "anchored.factor_tokens": 2048,
    "anchored.localization": None,
    "anchored.max_steps": 80,
    "anchored.n_beta": 1000,
    "anchored.parts": False,
    "anchored.precision": 0.1,
    "anchored.scored_tokens": 300_000,
    "anchored.when": None,
    "data.answer_column": None,
    "data.group_column": None,
    "data.mix": "even",
    "data.pair_column": None,
    "data.question_column": None,
    "data.revision": None,
    "data.system_prompt": None,
    "data.tables": {name: f"{subset}_perturbed/train" for name, subset in _OF_TOFU.items()},
    "data.template": "auto",
    "evaluation.choices": None,
    "evaluation.max_choices": None,
    "evaluation.tasks": None,
    "metrics.abilities": "unlearn_lab.evaluation.abilities.abilities",
    "metrics.tofu": "unlearn_lab.evaluation.tofu.tofu",
    "retrain.log": None,
    "unlearn.seed": None,
    "evaluation.max_new_tokens": 200,
    "model.dtype": "float32",
    "model.revision": None,
    "model.shape.family": "gpt_neo",
    **{f"{phase}.lora_rank": None for phase in ("pretrain", "finetune", "unlearn", "relearn", "verdict")},
    "retrain.checkpoints": None,
    "verdict.always": False,
    "verdict.batch_size": 16,
    "verdict.damage": 0.25,
    "verdict.level": 0.02,
    "verdict.lr": None,
    "verdict.max_rows": 400,
    "verdict.steps": 30,
    "verdict.tests": ["relearn", "patch", "round"],
}


def without_additions(settings: Mapping[str, Any], group: str = "") -> dict[str, Any]:
    """Return the settings without the added ones that are null or at their value in `ADDED`.

    `group` is the dotted name under which `settings` lie. It is empty for a whole job's settings.
    """
    group, kept = settings.get("_target_", group), {}
    for key, value in settings.items():
        name = f"{group}.{key}" if group else key
        if name not in ADDED or value not in (ADDED[name], None):
            inner = without_additions(value, name) if isinstance(value, dict) else value
            if inner or not value:  # a group that holds nothing but added settings is itself an addition
                kept[key] = inner
    return kept
