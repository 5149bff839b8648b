"""The settings under `model`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from unlearn_lab.config.additions import Added
from unlearn_lab.config.base import Positive, Settings


class Shape(Settings):
    of: str
    """The published model whose shape this is. The shape applies only while `model.name` is this name."""
    family: Annotated[Literal["gpt_neo", "gpt_neox", "llama"], Added("gpt_neo")] = "gpt_neo"
    """The architecture of the blocks."""
    layers: Annotated[int, Field(ge=1, le=256)]
    """The number of transformer blocks."""
    width: Annotated[int, Field(ge=1, le=16_384)]
    """The size of a hidden state."""
    heads: PositiveInt
    """The number of attention heads in a block."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("its width must be a multiple of its heads")
        return self


class ModelSettings(Settings):
    kind: Literal["language", "classifier"]
    """Whether the model predicts the next token or a row's class."""
    name: str
    """The model's id on the Hugging Face Hub, or its folder. It may also name a LoRA adapter alone."""
    revision: Annotated[str | None, Added()] = None
    """The commit, branch or tag to read from the Hub. By default it is the main branch."""
    like: Annotated[str | None, Added()] = None
    """A model that was fine-tuned from this one. The job takes its tokenizer, and as many embeddings as it has."""
    dtype: Annotated[Literal["float32", "bfloat16", "float16", "auto"], Added("float32")] = "float32"
    """The type in which the weights that do not train are kept in memory. `auto` is the checkpoint's own."""
    pretrained: bool
    """Whether to start from the published weights. If false, the job pretrains a base of its own."""
    frozen: bool
    """Whether a classifier's encoder stays fixed, so that only its head trains."""
    shape: Shape | None = None
    """The architecture to build if `model.pretrained` is false."""
    vocabulary: Annotated[int, Field(gt=256, le=2**20)]
    """The most tokens in the vocabulary of a base that the job pretrains itself."""
    step_size: Positive
    """The model's default for `llc.step_size`."""
    rmu_layer: PositiveInt
    """The model's default for `method.layer` with `method=rmu`."""
