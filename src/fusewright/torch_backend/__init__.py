"""`torch.compile(module, backend="fusewright")`, for inference on the CPU.

PyTorch's AOTAutograd first makes each captured graph functional, and keeps for itself all that concerns aliased
inputs, writes to inputs, autocast and `requires_grad`. What is left is split into the segments that are compiled and
the ops that PyTorch runs between them.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import torch
import torch._inductor.config
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.pytorch.decompositions import decompositions
from fusewright.frontends.pytorch.tensors import is_dense
from fusewright.torch_backend.partition import Partition
from fusewright.torch_backend.segment import Segment

Compiled = Callable[..., object]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Compiled:
    """`options` are those of `fusewright.compile`, and `freeze`, which says how weights are watched for changes."""
    # Functionalisation may close the gaps in an input, and `as_strided` would then read the wrong elements.
    reads_memory = any("as_strided" in str(node.target) for node in module.graph.nodes)
    if reads_memory and not all(is_dense(item) for item in example_inputs if isinstance(item, torch.Tensor)):
        return module.forward
    _remove_idle_dropout(module)
    compiler = aot_autograd(
        fw_compiler=partial(_compile_forward, options=options or {}),
        bw_compiler=lambda *_: _raising(Error('backend="fusewright" is for inference, and gives no gradients')),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )
    # With no memory for activations, a forward pass that autograd records computes nothing for the backward one.
    # Merging common subexpressions would make one tensor of two equal outputs.
    # With `fallback_random`, a draw whose result is not used still advances the generator.
    settings = torch._functorch.config.patch(activation_memory_budget=0.0, cse=False)
    with settings, torch._inductor.config.patch(fallback_random=True):
        return compiler(module, example_inputs)


def _remove_idle_dropout(module: fx.GraphModule) -> None:
    """Outside training, eager dropout gives the very tensor that it took. Traced, it would give a copy."""
    for node in module.graph.find_nodes(op="call_function", target=functional.dropout):
        arguments = inspect.signature(functional.dropout).bind(*node.args, **node.kwargs).arguments
        if arguments.get("training") is False or arguments.get("p") == 0:
            node.replace_all_uses_with(arguments["input"])
            module.graph.erase_node(node)
    module.recompile()


def _compile_forward(module: fx.GraphModule, examples: Sequence[object], options: Mapping[str, object]) -> Compiled:
    partition = Partition(module)
    if partition.unsupported:
        reasons = "; ".join(f"{op}: {reason}" for op, reason in partition.unsupported.items())
        if options.get("strict"):
            return _raising(
                UnsupportedError(f"strict=True allows only generated code, but there is none for {reasons}")
            )
        warnings.warn(f"PyTorch will run a part of this model itself: {reasons}", stacklevel=2)
    inputs = torch._guards.TracingContext.get().fw_metadata
    assert inputs is not None
    weights = {
        node.name
        for place, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if place in inputs.static_input_indices and not inputs.input_info[place].mutates_data
    }
    return make_boxed_func(partition.joined(lambda segment: Segment(segment, weights, options).run).forward)


def _raising(problem: Error) -> Compiled:
    """An error at compile time would reach the user wrapped in one of PyTorch's."""

    def fail(*arguments: object) -> NoReturn:
        raise problem

    return make_boxed_func(fail)
