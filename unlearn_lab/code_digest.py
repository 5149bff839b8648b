"""A digest of the code behind a result, so that an edit to that code is never answered from the store."""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from unlearn_lab.errors import UserError

# These hold no arithmetic: what they contribute to a result is in its settings.
_NEUTRAL = {f"unlearn_lab{part}" for part in ("", ".config", ".errors", ".store", ".terminal", ".code_digest")}
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def code_digest(*modules: str) -> str:
    """Of the modules' syntax trees, without comments or docstrings, and those of all non-library code they import."""
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name not in sources and name not in _NEUTRAL:
            sources[name], imported = _read(name, _loaded_form(name))
            waiting += imported
    return hashlib.sha256("\0".join(sorted(sources.values())).encode()).hexdigest()


@dataclass(frozen=True)
class _Loaded:
    """Changes when a module is imported again, or when a notebook swaps its functions."""

    identity: int
    functions: tuple[CodeType, ...]
    spec: Any = field(compare=False)  # kept alive, so that no later one has its identity


def _loaded_form(name: str) -> _Loaded:
    module = sys.modules.get(name)
    members = list(getattr(module, "__dict__", {}).values())
    members += [method for member in members if isinstance(member, type) for method in vars(member).values()]
    code = (member.__code__ for member in members if isinstance(member, FunctionType))
    spec = getattr(module, "__spec__", None)
    return _Loaded(id(spec), tuple(c for c in code if c.co_filename == getattr(module, "__file__", None)), spec)


@cache
def _read(name: str, loaded: _Loaded) -> tuple[str, list[str]]:
    """The module's bare source, and what it imports. A file that is edited while its old code runs is not reread."""
    packages = {"unlearn_lab", name.partition(".")[0]}
    if (path := _source_file(name, packages)) is None:
        raise UserError(f"{name} has no source file to key its results by. Put the class in a .py file.")
    source = path.read_bytes()
    if type(getattr(loaded.spec, "loader", None)) is SourceFileLoader:  # other loaders may rewrite the code
        on_disk = set(_nested(compile(source, str(path), "exec", dont_inherit=True)))
        if not on_disk.issuperset(loaded.functions):
            raise UserError(f"{path} has changed since it was imported. Reload it, or start Python again.")
    tree = ast.parse(source)
    imported = _imports(tree, name if path.name == "__init__.py" else name.rpartition(".")[0])
    return ast.unparse(_without_docstrings(tree)), [other for other in imported if _source_file(other, packages)]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _source_file(name: str, packages: set[str]) -> Path | None:
    top = name.partition(".")[0]
    if top not in packages and (top in sys.stdlib_module_names or (_origin(top) or "").startswith(_LIBRARIES)):
        return None
    origin = _origin(name)
    return Path(origin) if origin and origin.endswith(".py") else None


def _origin(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    try:
        return getattr(importlib.util.find_spec(name), "origin", None)
    except (ImportError, ValueError):  # the name of a function or class, not of a module
        return None


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return tree
