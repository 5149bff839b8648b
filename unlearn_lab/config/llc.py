"""The settings under `llc`, `anchored` and `calibration`, for the Local Learning Coefficient (LLC) and its samplers."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from unlearn_lab.config.additions import Added, Always
from unlearn_lab.config.base import NonNegative, Positive, Settings, Tokens, listed
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler
from unlearn_lab.geometry.sgld.sampler import Sampler

OF_BOTH_LLCS = ("when", "splits", "max_length", "skip_last_block", "seed", "memory_gb")  # the rest are the paper's
_Scale = Annotated[float, Field(gt=0, le=1)]


class LLCSettings(Settings):
    when: Literal["epochs", "ends", "never"]
    """Whether the LLCs are estimated after every epoch, at the ends of phases, or never."""
    paper: Annotated[bool, Always(True)] = True
    """Whether the paper's estimator runs beside the anchored one. It does with `llc=quick`, `standard` or `paper`, and
    if any setting is changed that only it reads."""
    splits: Annotated[tuple[Literal["forget", "retain"], ...], BeforeValidator(listed), Field(min_length=1)]
    """The splits on whose loss the LLCs are estimated."""
    engine: Literal["fast", "devinterp"]
    """Which sampler runs the chains (the random walks of the weights): `fast`, which is ours, or `devinterp`."""
    max_length: Tokens | None
    """The most tokens of a row of running text that the chains read, or null for all."""
    skip_last_block: bool
    """Whether the summaries across layers leave out the last block, as "The Geometry of Forgetting" does."""
    n_beta: Positive | Literal["by_size"]
    """The factor on the loss in the chains and in the estimate: the number of rows n times the inverse temperature.
    `by_size` is n / ln n for a split of n rows."""
    step_size: float
    """The step size of the chains. The `calibrate` command finds one."""
    localization: float
    """The strength with which a chain is pulled back to the checkpoint."""
    chains: int
    """The number of chains for each layer."""
    draws: int
    """The number of steps of a chain that enter the estimate."""
    burn_in: int
    """The number of first steps of a chain that are left out of the estimate."""
    batch_size: int
    """The number of rows in each step of a chain."""
    seed: int
    """The seed of the chains' batches and noise."""
    descent: bool
    """Whether a chain without noise runs too, to show how much of the estimate is plain gradient descent."""
    antithetic: bool
    """Whether the chains run in pairs with opposite noise, which lowers the standard error."""
    preconditioner: str
    """How a chain's steps are scaled: `none`, or `rmsprop` to scale each parameter's by its recent gradients."""
    memory_gb: float
    """The memory in GB that the chains' weights and activations may take. It changes no result, but the whole model
    gets no anchored chains unless they fit. On a GPU it is half of the free memory, unless the command line sets it."""
    precision: str
    """The precision of the chains: `32`, or `bf16` to compute in bfloat16 over float32 weights."""

    def sampler(self, n_beta: float) -> Sampler:
        return Sampler(n_beta=n_beta, **self.model_dump(include=set(Sampler.__dataclass_fields__) - {"n_beta"}))

    @model_validator(mode="after")
    def _sampler_accepts(self) -> Self:
        self.sampler(1.0)
        return self


class AnchoredSettings(Settings):
    when: Annotated[Literal["epochs", "ends", "never"] | None, Added()]
    """When the anchored LLCs are estimated: after all `epochs`, at the `ends` of phases, or `never`. By default they
    follow `llc.when`, so `llc=none` turns them off too."""
    n_beta: Annotated[float, Added(1000)]
    """The factor on the divergence from the checkpoint's own predictions, in the chains and in the estimate."""
    localization: Annotated[Positive | None, Added()]
    """The strength with which a chain is pulled back to the checkpoint. By default it is chosen once for the job, from
    the original."""
    parts: Annotated[Literal[False, True, "heads"], Added(False)]
    """Whether each block's attention and MLP (feed-forward part) get estimates of their own, beside the block's.
    With `heads`, each attention head does."""
    scales: Annotated[tuple[_Scale, ...], BeforeValidator(listed), Field(max_length=20), Added([1])] = (1,)
    """The shares of the job's localization at which the anchored LLCs are also estimated, at the ends of phases."""
    chains: Annotated[int, Added(4)]
    """The number of chains for each block."""
    draws: Annotated[int, Added(6)]
    """The fewest steps of a chain that enter the estimate."""
    precision: Annotated[float, Added(0.1)]
    """The standard error, as a share of the value, at which a block's chains stop. It is at most 0.1."""
    max_steps: Annotated[int, Added(80)]
    """The most steps of a chain. An estimate that has not settled by then is `unconverged`."""
    batch_tokens: Annotated[int, Added(256)]
    """About how many tokens each step of a chain reads."""
    factor_tokens: Annotated[int, Added(2048)]
    """About how many tokens are read in each of the two passes that fit the Fisher (curvature) matrix."""
    scored_tokens: Annotated[int, Added(300_000)]
    """The most tokens that are read to find the rows that hold most of the curvature, if a few rows do."""

    def sampler(self, seed: int = 0) -> AnchoredSampler:
        own = self.model_dump(exclude={"when", "localization", "parts", "scales"})
        return AnchoredSampler(seed=seed, **own)

    @model_validator(mode="after")
    def _sampler_accepts(self) -> Self:
        self.sampler()
        return self


class CalibrationSettings(Settings):
    phase: Literal["base", "finetune"]
    """The checkpoint at which `calibrate` tries its samplers: the `base`, or the end of `finetune`."""
    step_sizes: Annotated[tuple[Positive, ...], Field(min_length=1)]
    """The values of `llc.step_size` that `calibrate` tries."""
    localizations: Annotated[tuple[NonNegative, ...], Field(min_length=1)]
    """The values of `llc.localization` that `calibrate` tries."""
