"""From a graph to a model that runs on a GPU."""

from __future__ import annotations

from functools import partial
from importlib.util import find_spec

from fusewright.errors import Error, UnsupportedError
from fusewright.ir import Graph
from fusewright.targets.cuda.kernels.work import Gpu
from fusewright.targets.cuda.lowering import lower, runs_on_host, spelled_out
from fusewright.targets.hybrid import build_around_host_nodes
from fusewright.targets.model import Model, Options

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


def build(graph: Graph, options: Options) -> Model:
    if options.precision not in PRECISIONS:
        raise Error(f"there is no precision {options.precision!r}; choose from {', '.join(PRECISIONS)}")
    if missing := [name for name in ("torch", "triton") if not find_spec(name)]:
        raise UnsupportedError(f"the cuda target needs {' and '.join(missing)}: pip install 'fusewright[cuda]'")
    from fusewright.targets.cuda.devices import find_device
    from fusewright.targets.cuda.model import CudaModel

    device, gpu, graph = find_device(), Gpu(precision=options.precision), spelled_out(graph)

    def compile_part(part: Graph) -> Model:
        return CudaModel(part, lower(part, gpu, options.skip), gpu, device)

    return build_around_host_nodes(graph, options, compile_part, partial(runs_on_host, graph))
