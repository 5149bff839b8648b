"""All settings of one job, and the name of the job's folder."""

import hashlib
import json
import os
import re
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from unlearn_lab.config.additions import Added, without_additions
from unlearn_lab.config.base import Names, Seed, Settings, listed
from unlearn_lab.config.conflicts import refuse_conflicts
from unlearn_lab.config.data import DataSettings
from unlearn_lab.config.dotted import key_of
from unlearn_lab.config.evaluation import EvaluationSettings, RecoverySettings
from unlearn_lab.config.forget import ForgetSettings, InfluenceSettings
from unlearn_lab.config.llc import AnchoredSettings, CalibrationSettings, LLCSettings
from unlearn_lab.config.model import ModelSettings
from unlearn_lab.config.public import is_public
from unlearn_lab.config.running import AuditSettings, LauncherSettings, LoggerSettings
from unlearn_lab.config.training import PhaseSettings, RetrainSettings, TrainerSettings, UnlearnSettings
from unlearn_lab.config.tuning import Space, TuneSettings
from unlearn_lab.config.verdict import VerdictSettings

Training = Literal["pretrain", "finetune", "retrain", "helper", "unlearn", "relearn", "recovery"]
# These settings change no result, so they are left out of the hash in a job's folder name.
BOOKKEEPING = ("output_dir", "sweep", "recompute", "logger", "report", "leaderboard", "show_text")
_ADDED_METRICS = {name: f"unlearn_lab.evaluation.{name}.{name}" for name in ("abilities", "tofu")}


class Job(Settings):
    """A job is one cell of a sweep: one model, data set, forget set, method and seed."""

    choices: dict[str, str | None]
    """The option that was taken in each config group."""
    overrides: tuple[str, ...]
    """The job's overrides, as they were typed."""
    config_dir: str | None = None
    """The folder that was given with -cd."""
    launcher: LauncherSettings = Field(exclude=True)
    """How the job is launched."""
    seed: Seed
    """The seed of new weights, data order, dropout, random forget sets and the LLC's chains."""
    output_dir: Path
    """The folder that holds the results, the W&B runs and the store, which keeps finished work for reuse."""
    sweep: Annotated[str, Field(pattern=r"^\w[\w.,=+-]*$")]
    """The name of the job's parent folder under runs/, and of its W&B group."""
    recompute: Literal[Training, "features", "influence", "evaluation", "llc"] | None
    """A kind of step, such as `unlearn` or `llc`, to compute again although the store has its result."""
    model: ModelSettings
    """The model that the job starts from."""
    data: DataSettings
    """The rows that the job trains on and measures."""
    forget: ForgetSettings
    """How the forget set is chosen."""
    influence: InfluenceSettings
    """How influence is computed, for a forget set that is chosen by it."""
    method: dict[str, Any]
    """The unlearning method: `_target_` names its class, and the other keys are that class's arguments."""
    pretrain: PhaseSettings
    """How the base model is pretrained, if `model.pretrained` is false."""
    finetune: PhaseSettings
    """How the original, the retrained models and a method's helper models are trained from the base."""
    unlearn: UnlearnSettings
    """How the method trains the original to forget."""
    relearn: PhaseSettings
    """How the unlearned model is trained on the forget rows again, to see how soon they come back."""
    retrain: RetrainSettings
    """The models that are retrained without the forget set, with which the unlearned model is compared."""
    recovery: RecoverySettings
    """Further tests of whether forgetting lasts."""
    verdict: VerdictSettings
    """The tests behind the verdict, and its error rate."""
    evaluation: EvaluationSettings
    """How many rows the measurements use."""
    metrics: Annotated[dict[str, str | None], Added(entries=_ADDED_METRICS)]
    """The metrics, each as the dotted name of a function, or null to switch it off."""
    llc: LLCSettings
    """How the Local Learning Coefficients (LLCs) are estimated, as in the paper "The Geometry of Forgetting"."""
    anchored: AnchoredSettings
    """How the anchored Local Learning Coefficients are estimated, which follow the predictions and not the loss."""
    calibration: CalibrationSettings
    """The settings of the LLC's sampler that the `calibrate` command tries."""
    trainer: TrainerSettings
    """The device and the precision of training."""
    logger: LoggerSettings | None
    """Where the W&B run goes, or null for no run."""
    report: bool
    """Whether the command ends by writing the report."""
    show_text: bool
    """Whether the report and the job's folder hold the text of some forget rows, and the models' answers. `auto` is
    true only for generated data and public benchmarks."""
    leaderboard: Names | None = None
    """The leaderboard's columns, each as `metric` or `metric/split`. By default they are losses or accuracies."""
    tune: TuneSettings = Field(exclude=True)
    """The budget of the `tune` command."""
    search: Space | None = Field(None, exclude=True)
    """The settings that `tune` searches, from `method._search_`. By default it is the learning rate alone."""
    added: dict[str, Any] = Field(exclude=True)
    """The arguments that a release has added to the method, from `method._added_`, each with its old behaviour."""
    audit: AuditSettings | None = None
    """The checkpoints that the `audit` command was given."""

    @model_validator(mode="before")
    @classmethod
    def _settle_pretrained(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Resolve `model.pretrained=auto`: generated text gets a base of its own, unless another model is named."""
        model = raw["model"]
        if model.get("pretrained") != "auto":
            return raw
        own_base = raw["data"].get("generator") in ("wizards", "stories", "people")
        own_base &= model["name"] == (model.get("shape") or {}).get("of")
        return raw | {"model": model | {"pretrained": not own_base}}

    @model_validator(mode="before")
    @classmethod
    def _settle_mix(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Resolve `data.mix=auto`: `all` for questions and labelled rows, and `even` for running text.

        Running text may have a vast retain corpus. A job that selects its forget set fine-tunes on all training rows,
        so its mix is None.
        """
        data = raw["data"]
        usual = "all" if data.get("answers") or data.get("labelled") else "even"
        mix = usual if data.get("mix") in ("auto", None) else data["mix"]
        applies = raw["forget"].get("kind") == "corpus" or mix not in ("all", "even")  # a bad value is still refused
        return raw | {"data": data | {"mix": mix if applies else None}}

    @model_validator(mode="before")
    @classmethod
    def _settle_show_text(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"show_text": is_public(raw["data"])} if raw.get("show_text") in ("auto", None) else raw

    @model_validator(mode="before")
    @classmethod
    def _set_the_search_apart(cls, raw: dict[str, Any]) -> dict[str, Any]:
        method = dict(raw["method"])
        search, added = method.pop("_search_", None), method.pop("_added_", {})
        kept = {name: value for name, value in method.items() if name not in added or value != added[name]}
        return raw | {"search": search, "added": added, "method": kept}

    @model_validator(mode="before")
    @classmethod
    def _settle_own_model(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Resolve `model.kind=auto` by whether the data has labels, and name `model=hf` after its path's last part."""
        model, choices = raw["model"], raw["choices"]
        if not model.get("name"):
            raise ValueError("model.name is not set. Add model.name=FOLDER or HUB_ID.")
        if model.get("kind") == "auto":
            model = model | {"kind": "classifier" if raw["data"].get("labelled") else "language"}
        if choices["model"] == "hf":
            choices = choices | {"model": PurePath(os.path.abspath(str(model["name"]))).name}  # noqa: PTH100 (no links)
        return raw | {"model": model, "choices": choices}

    @model_validator(mode="before")
    @classmethod
    def _settle_given(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Fix the settings that follow from giving the original or the retrained models, and refuse other typed values.

        A given original has seen all rows of its files, so none can be held out, and it has no base to retrain.
        """
        given, typed = listed(raw["retrain"].get("checkpoints")) or None, {*map(key_of, raw["overrides"])}
        settled: dict[str, Any] = (
            {"retrain.repeats": (len(given), "retrain.checkpoints has that many")} if isinstance(given, list) else {}
        )
        if raw["retrain"].get("log"):
            settled = {"retrain.repeats": (0, "retrain.log stands in for the retrained models")}
        if audit := raw.get("audit"):  # each given model is a stage of one epoch, which has seen all rows of its files
            fixed = {"finetune.epochs": 1, "unlearn.epochs": 1, "relearn.epochs": 0, "data.mix": "even"}
            fixed |= {"retrain.repeats": len(audit["retrained"])}
            settled = {key: (value, "an audit trains no model") for key, value in fixed.items()}
        elif raw["finetune"].get("epochs") == 0:
            seen = (0, "finetune.epochs=0 gives a model that has seen these rows. Give unseen ones in data.holdout")
            no_base = (0, "finetune.epochs=0 leaves no base to retrain. Give your own in retrain.checkpoints")
            settled = {"retrain.repeats": no_base, "data.held_out_rows": seen, "data.extra_rows": seen} | settled
        raw = raw | {"retrain": raw["retrain"] | {"checkpoints": given}}
        for key, (value, reason) in settled.items():
            group, _, name = key.partition(".")
            if key in typed and raw[group][name] != value:
                raise ValueError(f"{key} must be {value}, since {reason}.")
            raw[group] = raw[group] | {name: value}
        return raw

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        refuse_conflicts(self)
        return self

    @property
    def corpus(self) -> bool:
        """Whether the data brings its own forget part, rather than having one selected."""
        return self.forget.kind == "corpus"

    @property
    def given_original(self) -> bool:
        return bool(self.audit) or not self.finetune.epochs

    @property
    def given_retrained(self) -> tuple[str, ...]:
        return self.audit.retrained if self.audit else self.retrain.checkpoints or ()

    @property
    def paper_when(self) -> str:
        return self.llc.when if self.llc.paper else "never"

    @property
    def anchored_when(self) -> str:
        return self.anchored.when or self.llc.when

    @property
    def estimates_llcs(self) -> bool:
        """Whether the job estimates the paper's LLCs, the anchored ones, or both."""
        return self.paper_when != "never" or self.anchored_when != "never"

    @property
    def verdict_lora_rank(self) -> int | None:
        ranks = (phase.lora_rank or 0 for phase in (self.finetune, self.unlearn, self.relearn))
        return self.verdict.lora_rank or max(ranks) or None

    @property
    def selects_on_test(self) -> bool:
        return self.forget.by_influence and self.influence.target == "test"

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"choices", "overrides", "config_dir"})

    @property
    def identity(self) -> dict[str, Any]:
        """The job's model, data, forget set, method and seed, which are the first five columns of its results."""
        return {**{axis: self.choices[axis] for axis in ("model", "data", "forget", "method")}, "seed": self.seed}

    @property
    def name(self) -> str:
        """The name of the job's folder. The same settings give the same name, in this release and in later ones."""
        settings = without_additions(
            self.model_dump(mode="json", exclude={"choices", "overrides", "config_dir", *BOOKKEEPING})
        )
        *axes, seed = self.identity.values()
        return slug("_".join([*axes, f"seed{seed}"]), settings)

    @property
    def folder(self) -> Path:
        return self.output_dir / "runs" / self.sweep / self.name


def slug(readable: str, whole: Any) -> str:
    """Make a folder name from the start of `readable`, with unsafe characters replaced, and a short hash of `whole`."""
    digest = hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()
    return re.sub(r"[^A-Za-z0-9_.]+", "-", readable)[:80].strip("-._") + f"_{digest[:8]}"
