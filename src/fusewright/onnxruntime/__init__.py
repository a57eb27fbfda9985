"""The part of ONNX Runtime's Python API that applications use. `install()` puts it in the real one's place."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from fusewright.onnxruntime.errors import *  # noqa: F403
from fusewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtMemType,
    RunOptions,
    SessionOptions,
    ignore,
)
from fusewright.onnxruntime.ports import ModelMetadata, NodeArg
from fusewright.onnxruntime.session import PROVIDER, InferenceSession
from fusewright.onnxruntime.values import IOBinding, OrtValue

__version__ = "1.32.0"
"""The release whose API this follows. Applications test it before they use a feature."""
package_name = "onnxruntime"

SEARCH_PATH = str(Path(__file__).with_name("search_path"))
"""A folder that makes a process see an installed `onnxruntime`, which is this package."""
CAPI_MODULES = (
    "_pybind_state",
    "build_and_package_info",
    "onnxruntime_inference_collection",
    "onnxruntime_pybind11_state",
)
PYTHON_TOOLS = ("datasets", "quantization", "tools", "transformers")
"""The subpackages of ONNX Runtime that are plain Python, and work on top of this one."""


def install() -> None:
    """Make `import onnxruntime` give this module. Modules that have imported the real one keep it."""
    _register("onnxruntime")
    real = PathFinder.find_spec("onnxruntime", [folder for folder in sys.path if folder != SEARCH_PATH])
    sys.modules[__name__].__path__[:-1] = real and real.submodule_search_locations or ()
    if SEARCH_PATH not in sys.path:
        sys.path.append(SEARCH_PATH)


def _register(name: str) -> None:
    """The modules of `capi` hold parts of what the package does, so the package serves as each of them."""
    sys.modules[f"{name}.capi"] = capi
    sys.modules.update(dict.fromkeys([name, *(f"{name}.capi.{part}" for part in CAPI_MODULES)], sys.modules[__name__]))


def __getattr__(name: str) -> ModuleType:
    if name in PYTHON_TOOLS and sys.modules.get("onnxruntime") is sys.modules[__name__]:
        return importlib.import_module(f"onnxruntime.{name}")
    raise AttributeError(f"Fusewright's stand-in for ONNX Runtime has no {name!r}")


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return "Fusewright, in place of ONNX Runtime"


def has_collective_ops() -> bool:
    return False


get_all_providers = get_available_providers
set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = preload_dlls = ignore
disable_telemetry_events = enable_telemetry_events = ignore
OrtArenaCfg = OrtMemoryInfo = create_and_register_allocator = create_and_register_allocator_v2 = ignore
set_global_thread_pool_sizes = ignore

capi = ModuleType(f"{__name__}.capi")
vars(capi).update(dict.fromkeys(CAPI_MODULES, sys.modules[__name__]), __path__=[])
_register(__name__)
