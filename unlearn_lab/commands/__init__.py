"""The commands of the command line, one in each file."""

import gc
import sys
from importlib import import_module
from typing import Any


def imported(module: str) -> Any:
    """Import a module that brings in the large libraries, with the garbage collector off.

    Their millions of objects live as long as the process. Searching them for garbage takes seconds at the start and at
    the end of a command, and makes Python put off the collections that would free a job's memory.
    """
    if "torch" in sys.modules or not gc.isenabled():  # a host program owns this process, so leave its collector alone
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()
