"""The commands, one a file."""

import gc
import sys
from importlib import import_module
from typing import Any


def imported(module: str) -> Any:
    """Import a module that brings in the large libraries, with the garbage collector off.

    Their millions of objects live as long as the process. Searching them for garbage takes seconds at the start and at
    the end of a command, and makes Python put off the collections that would free a job's memory.
    """
    if "torch" in sys.modules or not gc.isenabled():  # the process is a caller's
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()
