"""The CPU target: vector code for this processor, generated through LLVM."""

import importlib
from typing import Any

_HOMES = {"compile_for": "building", "profile": "profiling"}


def __getattr__(name: str) -> Any:
    """A cached model runs without the compiler, so that is imported on first use."""
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
