"""The settings under `data`. A source is a file, a folder or an id on the Hugging Face Hub."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from unlearn_lab.config.additions import Added, Was
from unlearn_lab.config.base import Names, Positive, Seed, Settings, Share, Tokens

Role = Literal["train", "validation", "retain", "forget", "test", "forget_test", "holdout"]
WINDOW = 256  # tokens in a row of running text, or of a classifier, by default
_OF_TOFU = {name: f"{name}_perturbed/train" for name in ("retain", "real_authors", "world_facts")}


class DataSettings(Settings):
    generator: Literal["wizards", "stories", "people", "reviews"] | None = None
    """The built-in generator that makes the rows, for the demos."""
    labelled: bool = False
    """Whether each row has a class label."""
    answers: bool = False
    """Whether each row is a question with an answer."""
    source: str | None = None
    """The folder or Hub id in which a benchmark, such as `data=tofu`, finds all of its subsets."""
    forget_split: str | None = None
    """Which of TOFU's forget sets `data=tofu` uses."""
    train: str | None = None
    """The source (a file, a folder or a Hub id) of the labelled training rows."""
    validation: str | None = None
    """The source of the validation rows, on whose loss each training row's influence is measured."""
    retain: str | None = None
    """The source of the rows that the model should keep."""
    forget: str | None = None
    """The source of the rows that the model should forget."""
    test: str | None = None
    """The source of held-out rows that are like the retain rows."""
    forget_test: str | None = None
    """The source of held-out rows that are like the forget rows."""
    holdout: str | None = None
    """The source of unseen rows, with which the verdict and membership inference compare the forget rows."""
    splits: dict[Role, str]
    """The split to read from each source that has several, by role, as in `data.splits.test=validation`."""
    subset: str | None
    """The subset (the Hub's "config") to read from every source."""
    subsets: dict[Role, str] = Field(default_factory=dict)
    """The subset to read from a single source, by role (such as `forget`), in place of `data.subset`."""
    revision: Annotated[str | dict[Role, str] | None, Added()] = None
    """The commit, branch or tag to read from the Hub: one for all sources, or one for each role, such as `forget`."""
    tables: Annotated[dict[str, Annotated[str, Field(pattern=r"^[^/]+/[^/]+$")]] | None, Added(_OF_TOFU)] = None
    """Further tables in `data.source` that only a benchmark's metric reads, each given by name as `subset/split`."""
    text_column: str | None
    """The column that holds the text. By default it is found among the usual names."""
    pair_column: Annotated[str | None, Added()] = None
    """The column that holds the second text of a labelled pair. By default it is found among the usual names."""
    question_column: Annotated[str | None, Added()] = None
    """The column that holds the question. By default it is found among the usual names."""
    answer_column: Annotated[str | None, Added()] = None
    """The column that holds the answer. By default it is found among the usual names."""
    group_column: Annotated[str | None, Added()] = None
    """The column that names each row's subject, such as a person. The verdict counts a subject's rows as one sample."""
    template: Annotated[str, Added("auto")] = "auto"
    """How a question is put to the model: `chat` (the tokenizer's chat template), `plain` (`Question: ... Answer:
    ...`), your own format with `{question}` and `{answer}`, or `auto`, which is `chat` if the tokenizer has one."""
    template_args: Annotated[dict[str, Any] | None, Added()] = None
    """Further arguments of the chat template, as in `data.template_args={enable_thinking:false}`."""
    system_prompt: Annotated[str | None, Added()] = None
    """The system prompt for each question or conversation that has none of its own."""
    mix: Annotated[Literal["all", "even"] | None, Added("even")] = None
    """Which retain rows join the forget rows in an epoch of fine-tuning: `all`, or `even` for as many as there are
    forget rows. `auto` is `all` for questions and labelled rows, and `even` for running text."""
    label_column: Names = ()
    """The column that holds the label, or several names of which the first present is used."""
    classes: Names | None = None
    """The labels in the order of the model's classes. By default they are sorted."""
    max_documents: PositiveInt | dict[Role, PositiveInt] | None
    """The most rows to take from a source, as a seeded random sample: one number for all, or one for each role."""
    max_gb: Positive = Field(exclude=True)
    """The most that the local files of one source may hold when they are unpacked, in GB. It changes no result."""
    max_length: Annotated[Tokens | Literal["auto"], Was(WINDOW, "auto")]
    """The most tokens in a row. `auto` is all that the model can read for questions and conversations, and else 256."""
    min_length: Tokens
    """The fewest tokens in the last row, when running text is joined and cut into rows. A shorter one is dropped."""
    extra_rows: NonNegativeInt
    """The most rows to set aside for methods that need rows which the original never saw, such as KGA."""
    held_out_rows: NonNegativeInt
    """The most rows to hold out for each test or validation split that has no source. Each takes at most about a tenth
    of the rows."""
    pretrain_share: Share
    """The share of the retain rows that is set aside to pretrain the base, if `model.pretrained` is false."""
    seed: Seed
    """The seed for generating, sampling and holding out rows. Jobs that differ only in `seed` see the same data."""

    @property
    def window(self) -> int:
        return WINDOW if self.max_length == "auto" else self.max_length

    @field_validator("template")
    @classmethod
    def _has_its_places(cls, template: str) -> str:
        places = re.findall(r"\{(\w*)\}", template)
        if template not in ("auto", "chat", "plain") and places != ["question", "answer"]:
            raise ValueError("it must be auto, chat, plain, or a text with {question}, then {answer}, and no other {}")
        return re.sub(r"\\+([nt])", lambda found: {"n": "\n", "t": "\t"}[found[1]], template)

    def limit(self, role: str) -> int | None:
        """Return the most documents to take from this role's source, or None for all."""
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
        if self.min_length > self.window:
            raise ValueError(f"min_length={self.min_length} is above max_length={self.window}")
        return self
