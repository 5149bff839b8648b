"""A job's settings as typed objects. Their defaults live in conf/, and docs/settings.md explains each."""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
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

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, lt=1)]
Tokens = Annotated[int, Field(ge=2)]
BOOKKEEPING = ("output_dir", "sweep", "recompute", "logger")  # these say where results go, not what they are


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
    name: str
    pretrained: bool
    shape: Shape | None = None
    vocabulary: Annotated[int, Field(gt=256)]
    step_size: Positive
    rmu_layer: PositiveInt


class DataSettings(Settings):
    generator: Literal["stories"] | None = None
    retain: str | None = None
    forget: str | None = None
    test: str | None = None
    forget_test: str | None = None
    splits: dict[Literal["retain", "forget", "test", "forget_test"], str]
    subset: str | None
    text_column: str | None
    max_documents: PositiveInt | None
    max_length: Tokens
    min_length: Tokens
    extra_rows: NonNegativeInt
    held_out_rows: NonNegativeInt
    pretrain_share: Share
    seed: NonNegativeInt

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.min_length > self.max_length:
            raise ValueError(f"min_length={self.min_length} is above max_length={self.max_length}")
        return self


class ForgetSettings(Settings):
    kind: Literal["corpus"]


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


class LLCSettings(Settings):
    when: Literal["epochs", "ends", "never"]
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


class TrainerSettings(Settings):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    precision: Literal["auto", "32-true", "bf16-mixed"]
    accumulate_grad_batches: PositiveInt

    @field_validator("precision", mode="before")
    @classmethod
    def _lightning_short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(value), value)


class LoggerSettings(Settings):
    project: str
    entity: str | None


class Job(Settings):
    """One cell of a sweep."""

    choices: dict[str, str | None]  # the option taken in each config group
    overrides: tuple[str, ...]
    seed: NonNegativeInt
    output_dir: Path
    sweep: Annotated[str, Field(pattern=r"^\w[\w.,=+-]*$")]
    recompute: Literal["pretrain", "finetune", "retrain", "unlearn", "relearn", "evaluation", "llc"] | None
    model: ModelSettings
    data: DataSettings
    forget: ForgetSettings
    method: dict[str, Any]  # `_target_` and that class's arguments
    pretrain: PhaseSettings
    finetune: PhaseSettings
    unlearn: PhaseSettings
    relearn: PhaseSettings
    retrain: RetrainSettings
    evaluation: EvaluationSettings
    llc: LLCSettings
    trainer: TrainerSettings
    logger: LoggerSettings | None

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
        for phase in ("pretrain", "finetune", "unlearn"):
            if getattr(self, phase).epochs == 0:
                raise ValueError(f"{phase}.epochs must be at least 1. Only relearn can be skipped.")
        if self.data.generator is None:
            for source in ("retain", "forget"):
                if getattr(self.data, source) is None:
                    raise ValueError(f"data.{source} is not set. Add data.{source}=FILE, FOLDER or HUB_ID.")
        return self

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
    return UserError("\n".join(lines.values()))
