"""Reads a module's source in the form that store keys hash: without comments, docstrings, messages or layout."""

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

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


class Source:
    """One module's code. `imports` may also name functions and classes, since `from a import b` does not say which.

    `noted` is the value of its `DIGEST`, if it has one.
    """

    def __init__(self, name: str, code: bytes, is_package: bool) -> None:
        self.imports: list[str] = []
        self._tree, self.noted = ast.parse(code), None
        package = name if is_package else name.rpartition(".")[0]
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Import):
                self.imports += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                self.imports += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "DIGEST":
                self.noted = getattr(node.value, "value", None)

    def digest(self, with_imports: bool) -> str:
        """Hash the syntax tree. Where the imports are left out, so is `DIGEST`, which can then note the result."""
        return hashlib.sha256(ascii(_plain(self._tree, with_imports)).encode()).hexdigest()[:16]


def running_source(name: str) -> Source:
    """Return the module's source as Python runs it. A file that is edited while its old code runs is not read again."""
    return _read(name, _loaded_form(name))


def source_file(name: str, importer: str) -> Path | None:
    """Find the file of a module that `importer` imports. Return None for a library, or for a name that is no module."""
    top = name.partition(".")[0]
    foreign = top not in ("unlearn_lab", importer.partition(".")[0])
    if foreign and (top in sys.stdlib_module_names or (_origin(top) or "").startswith(_LIBRARIES)):
        return None
    origin = _origin(name)
    return Path(origin) if origin and origin.endswith(".py") else None


@dataclass(frozen=True)
class _Loaded:
    """A cache key that changes when a module is imported again, or when a notebook swaps its functions."""

    identity: int
    functions: tuple[CodeType, ...]
    spec: Any = field(compare=False)  # kept alive, so that no later spec gets the same id()


def _loaded_form(name: str) -> _Loaded:
    module = sys.modules.get(name)
    members = list(getattr(module, "__dict__", {}).values())
    members += [method for member in members if isinstance(member, type) for method in vars(member).values()]
    code = (member.__code__ for member in members if isinstance(member, FunctionType))
    spec = getattr(module, "__spec__", None)
    return _Loaded(id(spec), tuple(c for c in code if c.co_filename == getattr(module, "__file__", None)), spec)


@cache
def _read(name: str, loaded: _Loaded) -> Source:
    if (path := source_file(name, name)) is None:
        raise UserError(f"{name} has no source file to key its results by. Put the class in a .py file.")
    code = path.read_bytes()
    if type(getattr(loaded.spec, "loader", None)) is SourceFileLoader:  # other loaders may rewrite the code
        on_disk = set(_nested(compile(code, str(path), "exec", dont_inherit=True)))
        if not on_disk.issuperset(loaded.functions):
            raise UserError(f"{path} has changed since it was imported. Reload it, or start Python again.")
    return Source(name, code, path.name == "__init__.py")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _origin(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    try:
        return getattr(importlib.util.find_spec(name), "origin", None)
    except (ImportError, ValueError):  # the name of a function or class, not of a module
        return None


def _plain(node: Any, with_imports: bool) -> Any:
    """Turn a syntax tree into lists, without the empty fields and f-string parts in which versions of Python differ."""
    if isinstance(node, list):
        return [_plain(item, with_imports) for item in node if _counts(item, with_imports)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("UserError", "notify"):
        return "message"
    if isinstance(node, ast.JoinedStr):
        return _plain([part for part in node.values if getattr(part, "value", None) != ""], with_imports)
    fields = ([key, _plain(value, with_imports)] for key, value in ast.iter_fields(node) if value not in (None, []))
    return [type(node).__name__, *fields]


def _counts(node: Any, with_imports: bool) -> bool:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return False
    is_note = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "DIGEST"
    return with_imports or not (is_note or isinstance(node, ast.Import | ast.ImportFrom))
