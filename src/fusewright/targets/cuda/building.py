"""From a graph to a model that runs on a GPU."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec

from fusewright.errors import Error, UnsupportedError
from fusewright.ir import Graph
from fusewright.targets.cuda.lowering import runs_on_host, spelled_out
from fusewright.targets.hybrid import build_around_host_nodes
from fusewright.targets.model import Model, Options

PRECISIONS = ("float32", "bfloat16x6", "tf32", "float16", "bfloat16")


def build(graph: Graph, options: Options) -> Model:
    if options.precision not in PRECISIONS:
        raise Error(f"there is no precision {options.precision!r}; choose from {', '.join(PRECISIONS)}")
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise UnsupportedError(f"the cuda target needs {' and '.join(missing)}: pip install 'fusewright[cuda]'")
    from fusewright.targets.cuda.devices import find_device
    from fusewright.targets.cuda.model import CudaModel

    find_device()  # Even a model that is all host nodes must say what is missing.
    return build_around_host_nodes(spelled_out(graph), options, partial(CudaModel, options=options), runs_on_host)
