"""A digest of the code behind a result, so that an edit to that code is never answered from the store."""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from unlearn_lab.errors import UserError

# These hold no arithmetic: what they contribute to a result is in its settings.
_NEUTRAL = {f"unlearn_lab{part}" for part in ("", ".config", ".errors", ".store", ".terminal", ".code_digest")}
_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def code_digest(*modules: str) -> str:
    """Of the modules' syntax trees, without comments or docstrings, and those of all non-library code they import."""
    return _digest(modules, tuple(id(getattr(sys.modules.get(name), "__spec__", None)) for name in modules))


@cache
def _digest(modules: tuple[str, ...], _loaded: tuple[int, ...]) -> str:
    """Read once for each import of the modules: a file that is edited while its old code runs keeps the old digest."""
    packages = {"unlearn_lab", *(name.partition(".")[0] for name in modules)}
    sources: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        name = waiting.pop()
        if name in sources or name in _NEUTRAL:
            continue
        if (path := _source_file(name, packages)) is None:
            if name in modules:
                raise UserError(f"{name} has no source file to key its results by. Put the class in a .py file.")
            continue
        tree = ast.parse(path.read_bytes())
        sources[name] = ast.unparse(_without_docstrings(tree))
        waiting += _imports(tree, name if path.name == "__init__.py" else name.rpartition(".")[0])
    return hashlib.sha256("\0".join(sorted(sources.values())).encode()).hexdigest()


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
