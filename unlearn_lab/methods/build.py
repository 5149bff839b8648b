"""Finding a method's class from its settings, and checking its arguments."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, get_type_hints

from hydra.utils import get_object
from pydantic import ConfigDict, ValidationError, create_model

from unlearn_lab.config.base import explain
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.methods.method import Method


def imported(key: str, target: Any) -> Any:
    try:
        return get_object(str(target))
    except Exception as error:  # whatever importing the user's file raises
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f"Cannot import {key}={target}: {cause}. Put its file in the current folder, or in the -cd folder."
        ) from None


def build_method(settings: Mapping[str, Any]) -> tuple[type[Method], dict[str, Any]]:
    """Return the class that `_target_` names, and its arguments, checked against its constructor's annotations."""
    target = settings.get("_target_")
    kind = imported("method._target_", target)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UserError(f"method._target_={target} must be a subclass of unlearn_lab.methods.method.Method.")
    try:
        return kind, _schema(kind.__init__)(
            **{name: settings[name] for name in settings if name != "_target_"}
        ).model_dump()
    except ValidationError as error:
        raise explain(error, ("method",)) from None


@cache
def _schema(constructor: Any) -> Any:
    hints = get_type_hints(constructor, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if argument.default is argument.empty else argument.default)
        for name, argument in list(inspect.signature(constructor).parameters.items())[1:]
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
