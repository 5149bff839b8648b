"""Finds the code that a job's settings name, which may be a user's own, and the files that a method reads."""

import inspect
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from hydra.utils import get_object
from pydantic import ConfigDict, ValidationError, create_model

from unlearn_lab.config.base import explain
from unlearn_lab.errors import UserError, first_line
from unlearn_lab.methods.method import Method
from unlearn_lab.phases.phase import Phase
from unlearn_lab.store.files import digest, file_digest


def imported(key: str, target: Any) -> Any:
    try:
        return get_object(str(target))
    except Exception as error:  # whatever importing the user's file raises
        cause = first_line(error.__cause__ or error)
        if cause.endswith("is not a package"):  # Hydra has found the file, and tried the last name as a module
            raise UserError(
                f"Cannot import {key}={target}: its file has no {str(target).rpartition('.')[2]}."
            ) from None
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


def input_files(module: type[Phase], arguments: Mapping[str, Any]) -> list[Path]:
    """List the files and folders that the module declares."""
    declared: Any = () if module.input_files is Phase.input_files else module(**arguments).input_files()
    return [Path(one).expanduser() for one in ([declared] if isinstance(declared, str | Path) else declared)]


def input_digests(module: type[Phase], arguments: Mapping[str, Any]) -> list[str]:
    digests = []
    for path in input_files(module, arguments):
        if path.is_dir():
            inside = (file for file in path.rglob("*") if file.is_file())
            digests.append(digest({file.relative_to(path).as_posix(): file_digest(file) for file in inside}))
        elif path.is_file():
            digests.append(file_digest(path))
        else:
            raise UserError(f"{module.__name__} reads {path}, and there is no such file or folder in {Path.cwd()}.")
    return digests
