"""The layers of linear-attention models. ONNX has since adopted both, and defines them as functions."""

from __future__ import annotations

import copy

from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.functions import expand_schema_function
from fusewright.frontends.onnx_import.node import FunctionCall, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value

ADOPTED_IN = 29


def _as_standard(node: OnnxNode, inputs: tuple[Value | None, ...], shared: tuple[str, ...]) -> FunctionCall:
    standard = copy.copy(node)
    standard.domain, standard.opset = "", ADOPTED_IN
    standard.attributes = {name: node.attributes[name] for name in shared if node.has(name)}
    return expand_schema_function(standard, *inputs)


@converts("LinearAttention", domain=DOMAIN)
def _(node: OnnxNode, *inputs: Value | None) -> FunctionCall:
    node.refuse(state_window=node.integer("state_window", 0))
    return _as_standard(node, inputs, ("chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule"))


@converts("CausalConvWithState", domain=DOMAIN)
def _(node: OnnxNode, *inputs: Value | None) -> FunctionCall:
    layouts = ("channels_last", "input_channel_offset", "input_channels", "state_length", "state_window")
    node.refuse(**{name: node.integer(name, 0) for name in (*layouts, "state_update_capacity")})
    node.refuse(ndim=node.integer("ndim", 1) != 1, state_channels_last=node.integer("state_channels_last", -1) == 1)
    return _as_standard(node, inputs, ("activation", "dilation"))
