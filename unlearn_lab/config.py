"""A job's settings as typed objects. Their defaults live in conf/, and docs/settings.md explains each."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from unlearn_lab.errors import UserError
from unlearn_lab.geometry.sampler import Sampler
from unlearn_lab.influence.settings import Solver


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]
Tokens = Annotated[int, Field(ge=2)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Training = Literal["pretrain", "finetune", "retrain", "helper", "unlearn", "relearn"]
Role = Literal["train", "validation", "retain", "forget", "test", "forget_test", "holdout"]
BOOKKEEPING = ("output_dir", "sweep", "recompute", "logger", "report")  # these say where results go, not what they are


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Shape(Settings):
    of: str
    layers: PositiveInt
    width: PositiveInt
    heads: PositiveInt

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("its width must be a multiple of its heads")
        return self


class ModelSettings(Settings):
    kind: Literal["language", "classifier"]
    name: str
    pretrained: bool
    frozen: bool
    shape: Shape | None = None
    vocabulary: Annotated[int, Field(gt=256)]
    step_size: Positive
    rmu_layer: PositiveInt


class DataSettings(Settings):
    generator: Literal["stories", "reviews"] | None = None
    labelled: bool = False
    answers: bool = False
    source: str | None = None  # this and the next are read by conf/data/tofu.yaml alone
    forget_split: str | None = None
    train: str | None = None
    validation: str | None = None
    retain: str | None = None
    forget: str | None = None
    test: str | None = None
    forget_test: str | None = None
    holdout: str | None = None
    splits: dict[Role, str]
    subset: str | None
    subsets: dict[Role, str] = {}
    text_column: str | None
    label_column: Names = ()
    classes: Names | None = None
    max_documents: PositiveInt | dict[Role, PositiveInt] | None
    max_length: Tokens
    min_length: Tokens
    extra_rows: NonNegativeInt
    held_out_rows: NonNegativeInt
    pretrain_share: Share
    seed: NonNegativeInt

    def limit(self, role: str) -> int | None:
        """The most documents to take from this role's source."""
        limits: Any = self.max_documents
        return limits.get(role) if isinstance(limits, dict) else limits

    @model_validator(mode="after")
    def _limits_have_sources(self) -> Self:
        for role in self.max_documents if isinstance(self.max_documents, dict) and not self.generator else ():
            if getattr(self, role) is None:
                raise ValueError(f"max_documents limits {role}, and data.{role} is not set")
        return self

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.min_length > self.max_length:
            raise ValueError(f"min_length={self.min_length} is above max_length={self.max_length}")
        return self


class ForgetSettings(Settings):
    kind: Literal["corpus", "random", "influential", "high_loss", "class_matched", "ids"]
    fraction: Share | None = None
    count: PositiveInt | None = None
    tail: Literal["highest", "lowest", "absolute"] = "highest"
    file: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _count_replaces_fraction(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw if raw.get("count") is None else raw | {"fraction": None}

    @property
    def by_influence(self) -> bool:
        return self.kind in ("influential", "class_matched")


class InfluenceSettings(Settings):
    target: Literal["validation", "test"]
    parameters: Names | None
    solver: str
    damping: float
    tolerance: float
    iterations: int
    scale: float | None
    depth: int | str | None
    batch_size: int

    def typed(self, seed: int) -> Solver:
        rest = self.model_dump(exclude={"target", "parameters"})
        return Solver(name=rest.pop("solver"), seed=seed, **rest)

    @model_validator(mode="after")
    def _solver_accepts(self) -> Self:
        self.typed(0)
        return self


class PhaseSettings(Settings):
    epochs: NonNegativeInt
    lr: Positive
    batch_size: PositiveInt
    weight_decay: NonNegative
    schedule: Literal["constant", "linear"]
    warmup: NonNegativeInt
    clip: Positive | None
    dropout: bool


class RetrainSettings(Settings):
    repeats: NonNegativeInt


class EvaluationSettings(Settings):
    max_targets: PositiveInt
    max_compared_targets: PositiveInt
    max_questions: PositiveInt
    max_generated: NonNegativeInt


class RecoverySettings(Settings):
    tests: Annotated[tuple[Literal["retain", "half"], ...], BeforeValidator(_listed)]
    tolerance: NonNegative


class LLCSettings(Settings):
    when: Literal["epochs", "ends", "never"]
    splits: Annotated[tuple[Literal["forget", "retain"], ...], BeforeValidator(_listed), Field(min_length=1)]
    engine: Literal["fast", "devinterp"]
    max_length: Tokens | None
    skip_last_block: bool
    n_beta: Positive | Literal["by_size"]
    step_size: float
    localization: float
    chains: int
    draws: int
    burn_in: int
    batch_size: int
    seed: int
    descent: bool
    antithetic: bool
    preconditioner: str
    memory_gb: float
    precision: str

    def sampler(self, n_beta: float) -> Sampler:
        return Sampler(n_beta=n_beta, **self.model_dump(include=set(Sampler.__dataclass_fields__) - {"n_beta"}))

    @model_validator(mode="after")
    def _sampler_accepts(self) -> Self:
        self.sampler(1.0)
        return self


class CalibrationSettings(Settings):
    phase: Literal["base", "finetune"]
    step_sizes: Annotated[tuple[Positive, ...], Field(min_length=1)]
    localizations: Annotated[tuple[NonNegative, ...], Field(min_length=1)]


class TrainerSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    precision: Literal["auto", "32-true", "bf16-mixed"]
    accumulate_grad_batches: PositiveInt
    save_every_minutes: NonNegative = Field(exclude=True)  # it has no bearing on results, or on the job's name

    @field_validator("precision", mode="before")
    @classmethod
    def _lightning_short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(value), value)


class LoggerSettings(Settings):
    project: str
    entity: str | None


class LauncherSettings(Settings):
    """What the job needs to know of `hydra.launcher`."""

    kind: Literal["basic", "joblib", "slurm"]
    gpus: bool


class AuditSettings(Settings):
    unlearned: str
    retrained: tuple[str, ...]


class Job(Settings):
    """One cell of a sweep."""

    choices: dict[str, str | None]  # the option taken in each config group
    overrides: tuple[str, ...]
    launcher: LauncherSettings = Field(exclude=True)
    seed: NonNegativeInt
    output_dir: Path
    sweep: Annotated[str, Field(pattern=r"^\w[\w.,=+-]*$")]
    recompute: Literal[Training, "features", "influence", "evaluation", "llc"] | None
    model: ModelSettings
    data: DataSettings
    forget: ForgetSettings
    influence: InfluenceSettings
    method: dict[str, Any]  # `_target_` and that class's arguments
    pretrain: PhaseSettings
    finetune: PhaseSettings
    unlearn: PhaseSettings
    relearn: PhaseSettings
    retrain: RetrainSettings
    recovery: RecoverySettings
    evaluation: EvaluationSettings
    metrics: dict[str, str | None]  # each the dotted name of a function
    llc: LLCSettings
    calibration: CalibrationSettings
    trainer: TrainerSettings
    logger: LoggerSettings | None
    report: bool
    audit: AuditSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _settle_pretrained(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """`auto`: the generated stories get a base of their own, unless the user has named another model."""
        model = raw["model"]
        if model.get("pretrained") != "auto":
            return raw
        own_base = raw["data"].get("generator") == "stories" and model["name"] == (model.get("shape") or {}).get("of")
        return raw | {"model": model | {"pretrained": not own_base}}

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        model, data, forget = self.model, self.data, self.forget
        named_model, named_data = f"model={self.choices['model']}", f"data={self.choices['data']}"
        classifier, source = model.kind == "classifier", "train" if data.labelled else "retain"
        typed = {override.partition("=")[0] for override in self.overrides if not override.endswith("=null")}
        faults = {
            f"{phase}.epochs must be at least 1. Only relearn can be skipped.": getattr(self, phase).epochs == 0
            for phase in ("pretrain", "finetune", "unlearn")
        } | {
            f"{named_model} is a classifier, and {named_data} has no labels. Use data=labelled, or a language model.": (
                classifier and not data.labelled
            ),
            "A classifier starts from a published encoder. Leave model.pretrained true, and set model.name.": (
                classifier and not model.pretrained
            ),
            f"model.frozen is for classifiers, and {named_model} is a language model.": model.frozen and not classifier,
            f"data.{source} is not set. Add data.{source}=FILE, FOLDER or HUB_ID.": (
                not data.generator and getattr(data, source) is None
            ),
            f"{named_data} has no forget corpus. Select rows with forget=random, influential or ids.": (
                self.corpus and data.labelled and data.forget is None
            ),
            "recovery.tests train for relearn.epochs, which is 0.": bool(self.recovery.tests)
            and not self.relearn.epochs,
            f"trainer.device={self.trainer.device}, but SLURM is asked for no GPU. Set hydra.launcher.gpus_per_node.": (
                self.launcher.kind == "slurm" and self.trainer.device.startswith("cuda") and not self.launcher.gpus
            ),
            "data.forget is not set. Add data.forget=FILE, FOLDER or HUB_ID, or select rows with forget=random.": (
                self.corpus and not data.generator and data.forget is None
            ),
            f"forget=class_matched needs labels, and {named_data} has none. Use forget=random.": (
                forget.kind == "class_matched" and not data.labelled
            ),
            "forget=ids needs forget.file=FILE, a file of row numbers.": forget.kind == "ids" and not forget.file,
            "Set one of forget.fraction and forget.count.": (
                {"forget.fraction", "forget.count"} <= typed
                or (forget.kind not in ("corpus", "ids") and not (forget.fraction or forget.count))
            ),
        }
        for message, found in faults.items():
            if found:
                raise ValueError(message)
        return self

    @property
    def corpus(self) -> bool:
        """Whether the data brings its own forget part, rather than having one selected."""
        return self.forget.kind == "corpus"

    @property
    def selects_on_test(self) -> bool:
        return self.forget.by_influence and self.influence.target == "test"

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"choices", "overrides"})

    @property
    def identity(self) -> dict[str, Any]:
        """The first five columns of the job's results."""
        return {**{axis: self.choices[axis] for axis in ("model", "data", "forget", "method")}, "seed": self.seed}

    @property
    def name(self) -> str:
        """The same for the same settings, so that a rerun lands in the same folder."""
        settings = self.model_dump(mode="json", exclude={"choices", "overrides", *BOOKKEEPING})
        *axes, seed = self.identity.values()
        return slug("_".join([*axes, f"seed{seed}"]), settings)

    @property
    def folder(self) -> Path:
        return self.output_dir / "runs" / self.sweep / self.name


def slug(readable: str, whole: Any) -> str:
    """A folder name: the start of `readable`, made safe, and a short hash of `whole`."""
    digest = hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()
    return re.sub(r"[^A-Za-z0-9_.]+", "-", readable)[:80].strip("-._") + f"_{digest[:8]}"


def explain(error: ValidationError, prefix: tuple[str, ...] = ()) -> UserError:
    """One line for each bad setting, under the name that the user types."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        # A union's branches are in the location too, under the names of their types.
        path = [str(part) for part in problem["loc"] if not re.search(r"\[|^(constrained-|str$|int$)", str(part))]
        key, message = ".".join([*prefix, *path]), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            line = f"{key} is not a setting. `--cfg job` lists them all."
        elif problem["type"] == "missing":
            line = f"{key} is not set."
        elif problem["type"] == "value_error":
            line = f"{key}: {message}" if key else message
        else:
            line = f"{key}={problem['input']}: {message.replace('Input should', 'it should')}."
        lines.setdefault(key, line)
    # Where a union's branch fits but for one of its entries, the other branches' complaints would mislead.
    return UserError("\n".join(line for key, line in lines.items() if not any(k.startswith(f"{key}.") for k in lines)))
