"""Reads a model's config, tokenizer and weights, or an adapter alone, from a folder or from the Hugging Face Hub."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils import cached_file, find_adapter_config_file

from unlearn_lab.errors import UserError, first_line, notify, refuse_lfs_pointer
from unlearn_lab.models import lora
from unlearn_lab.models.base import Base
from unlearn_lab.models.blocks import other_modalities, stack_name
from unlearn_lab.models.half_precision import NARROW, keep_narrow, restore_constants
from unlearn_lab.models.hub import no_hub_kernels, offline_if_unreachable

KEY = "model.name="  # how messages name a model, unless a command has its own word
_APART = "Save the adapter in a folder of its own and give that, or merge it with peft's `merge_and_unload`."
_OLD_BUFFERS = r"(attn|attention)\.(masked_)?bias$|inv_freq$"  # older transformers saved these; they are harmless


@dataclass(frozen=True)
class Repository:
    """A repository is a model's folder or Hub id. `dtype` is the weights' type in memory; `auto` follows the config.

    An adapter is put on the model `beneath`, if that is given. A model that is `like` one of its own descendants gets
    that one's tokenizer and added tokens.
    """

    name: str
    revision: str | None = None
    dtype: str = "float32"
    key: str = KEY
    beneath: str | None = None
    like: "Repository | None" = None

    def __str__(self) -> str:
        return f"{self.key}{self.name}"

    @cached_property
    def under(self) -> "Repository | None":
        """Return the repository of the model that this adapter applies to, or None if this is not an adapter."""
        if (adapter := self._adapter) is None:
            return None
        if not (name := self.beneath or self.stated_base()):
            raise UserError(f"{self} is an adapter, and its adapter_config.json has no base_model_name_or_path.")
        key = f"the base_model_name_or_path in the adapter_config.json of {self.name}, "
        revision = adapter.get("revision") if name == self.stated_base() else None
        under = replace(self, name=name, revision=revision, key="--base " if self.beneath else key)
        if under._adapter is not None:
            raise UserError(f"{self} is an adapter over another adapter. Merge the lower one into its own base.")
        return under

    def stated_base(self) -> str | None:
        return (self._adapter or {}).get("base_model_name_or_path")

    def folder(self) -> Path:
        """Return the folder that holds the files. For a Hub id that is in the cache, with those read so far."""
        with self._loading() as location:
            if Path(location).is_dir():
                return Path(location)
            return Path(self._file("adapter_config.json" if self.under else "config.json") or "").parent

    def config(self) -> Any:
        if self.under:
            return self.under.config()
        with self._loading() as location:
            config = AutoConfig.from_pretrained(location, revision=self.revision, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise UserError(f"{self} is quantized, so its weights cannot be trained or measured. Give the 16-bit ones.")
        return config

    def saved_as(self, task_type: str, ending: str) -> bool:
        """Whether it is an adapter with this task type of peft's, or a model whose class's name has this ending."""
        classes = self.config().architectures or ()
        return (self._adapter or {}).get("task_type") == task_type or any(name.endswith(ending) for name in classes)

    def tokenizer(self) -> Any:
        """Load the tokenizer, or return None if there is none. An adapter without one uses its base model's."""
        if self.like and (theirs := self.like.tokenizer()):
            return theirs
        with self._loading() as location:
            if (folder := Path(location)).is_dir():
                has_one = any(any(folder.glob(files)) for files in ("tokenizer*", "vocab*", "*.model"))
            else:
                has_one = not self.under or bool(self._file("tokenizer_config.json"))
            if has_one:
                tokenizer = AutoTokenizer.from_pretrained(location, revision=self.revision, trust_remote_code=False)
                return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
        return self.under and self.under.tokenizer()

    def weights(self, kind: Any, config: Any, **options: Any) -> tuple[Base, list[str]]:
        """Load the model as a base with no new matrices, and list the parameters that its files lack."""
        model, missing = (self.under or self)._stored(kind, config, self if self.under else None, **options)
        factors, replaced = None, set[str]()
        if self.under:
            with self._loading() as location:
                model, factors, replaced = lora.merge_saved(model, location, self.revision)
        for name in other_modalities(model):
            model.get_parameter(name).requires_grad_(False)
        base = Base(
            model.eval(),
            frozenset(),
            commits=self.commits(),
            under=self.under.name if self.under else None,
            adapter=factors,
        )
        return base, sorted(missing - replaced)

    def outline(self, kind: Any, config: Any) -> Any:
        """Build the model with shapes but no weights, on the meta device."""
        with self._loading(), torch.device("meta"):
            model = _class_for(kind, config).from_config(config, dtype=self._type(config), trust_remote_code=False)
        for tuned in filter(None, (self if self.under else None, self.like)):
            tuned._make_room_in(model)
        with self._loading():
            return _prepared(model).eval()

    def commits(self) -> dict[str, str]:
        """Map each Hub repository that the model comes from to the commit that was read."""
        own = {} if Path(self.name).expanduser().is_dir() else {self.name: self.folder().name}
        return own | (self.under.commits() if self.under else {})

    def _stored(self, kind: Any, config: Any, adapter: "Repository | None", **options: Any) -> tuple[Any, set[str]]:
        options |= {"trust_remote_code": False, "weights_only": True, "output_loading_info": True}
        with self._loading() as location:
            if (dtype := self._type(config)) in NARROW and config.dtype not in (dtype, None):
                notify(
                    f"{self} is stored in {config.dtype}, and is rounded to {dtype}. All results, and any adapter that "
                    "is trained on it, are those of the rounded weights.".replace("torch.", "")
                )
            model, report = _class_for(kind, config).from_pretrained(
                location, revision=self.revision, config=config, dtype=dtype, **options
            )
            for tuned in filter(None, (adapter, self.like)):
                tuned._make_room_in(model)
            model = _prepared(model)
        self._mind_unread(model, report["unexpected_keys"])
        missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        return model, missing

    def _make_room_in(self, model: Any) -> None:
        """Give the model that this one was trained from as many embeddings as this one has."""
        with self._loading() as location:
            torch.default_generator.manual_seed(0)
            if self.under:
                lora.make_room_for_tokens(model, location, self.revision)
            elif (size := self.config().get_text_config().vocab_size) != model.config.get_text_config().vocab_size:
                model.resize_token_embeddings(size, mean_resizing=False)

    def _type(self, config: Any) -> torch.dtype:
        if self.dtype != "auto":
            return getattr(torch, self.dtype)
        return config.dtype if config.dtype in NARROW else torch.float32

    def _mind_unread(self, model: Any, unread: Collection[str]) -> None:
        """Check the saved tensors that transformers skipped because the architecture has no place for them.

        An adapter's tensors are an error, and tensors inside the blocks get a note. Others, such as another task's
        head, pass.
        """
        if adapted := sorted(key for key in unread if re.search(r"lora|ia3|(^|\.)adapter", key, re.IGNORECASE)):
            raise UserError(f"{self} holds an adapter's tensors among its own, such as {adapted[0]}. {_APART}")
        stack = f"{stack_name(model)}.".removeprefix(f"{model.base_model_prefix}.")
        if inner := sorted(key for key in unread if stack in key and not re.search(_OLD_BUFFERS, key)):
            notify(f"{self} has {len(inner)} tensors that its architecture does not read, such as {inner[0]}.")

    @cached_property
    def _adapter(self) -> dict[str, Any] | None:
        with self._loading() as location:
            folder, file = Path(location), find_adapter_config_file(location, revision=self.revision)
            if (file or any(folder.glob("adapter_model*"))) and not lora.is_alone(folder):
                raise UserError(f"{self} holds an adapter beside a whole model, which may or may not have it. {_APART}")
            if inner := next(folder.glob("*/adapter_config.json"), None):
                notify(f"The adapter in {inner.parent} is not applied to {self.name}. To use it, give its own folder.")
            return json.loads(Path(file).read_bytes()) if file else None

    def _file(self, name: str) -> str | None:
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, name, revision=self.revision, **lenient)

    @contextmanager
    def _loading(self) -> Iterator[str]:
        name, key, path = self.name, self.key, Path(self.name).expanduser()
        if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1 or path.exists()):
            raise UserError(f"{self}: there is no such folder. Give a model's folder or its Hub id.")
        if path.is_dir() and self.revision and key == KEY:
            raise UserError(f"model.revision={self.revision} is for a model on the Hub, and {name} is a folder.")
        try:
            reach = nullcontext() if path.is_dir() else offline_if_unreachable()
            with torch.random.fork_rng(devices=[]), no_hub_kernels(), reach:
                yield str(path) if path.is_dir() else name
        except UserError:
            raise
        except Exception as error:  # transformers, the Hub client and the weight formats share no class of errors
            for file in filter(Path.is_file, path.glob("*")):
                with file.open("rb") as content:
                    refuse_lfs_pointer(file, content.read(100))
            if path.is_dir() or not isinstance(error, OSError):
                raise UserError(f"Cannot load {self}: {first_line(error)}") from None
            raise UserError(
                f"{self} is not a local folder, and the Hugging Face Hub did not serve it"
                + f" at the revision {self.revision}" * bool(self.revision)
                + ".\nCheck the name, the network and your access to it, or give a local copy"
                + (f": {key}FOLDER." if key.endswith(("=", " ")) and "," not in key else ".")
                + "\nThe sizes 1m, 8m and 28m can also be pretrained on the spot: model.pretrained=false."
                * ("TinyStories" in name)
            ) from None


def _class_for(kind: Any, config: Any) -> Any:
    """Transformers lists some multimodal language models, such as Mistral 3, only as models of images and text."""
    wrapped = (
        kind is AutoModelForCausalLM and type(config) not in kind._model_mapping and hasattr(config, "text_config")
    )
    return AutoModelForImageTextToText if wrapped else kind


def _prepared(model: Any) -> Any:
    if model.config.dtype not in NARROW:
        return model
    restore_constants(model)
    return keep_narrow(model)
