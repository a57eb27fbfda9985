"""Attention on a KV cache, and its short cuts through masks."""

import numpy as np
import pytest
from machines import MACHINES, check
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.lower import lower
from fusewright.machine.variants import overriding
from fusewright.ops.kv_cache import write_cache


def on_cache(query, key, value, past_key, past_value):
    keys, values = ops.concatenate(past_key, key, axis=2), ops.concatenate(past_value, value, axis=2)
    return ops.attention(query, keys, values, scale=0.3, causal=past_key.shape[2])


@pytest.mark.parametrize(("heads", "queries", "past", "depth"), [(6, 1, 531, 32), (10, 2, 30, 9), (16, 21, 100, 16)])
def test_the_past_is_read_where_it_lies(heads, queries, past, depth, machine):
    shapes = (2, heads, queries, depth), *[(2, 2, queries, depth)] * 2, *[(2, 2, past, depth)] * 2
    check(on_cache, *shapes, machine=machine, symbolic=[2] * (past == 30))


@pytest.mark.parametrize("queries", [1, 19])
def test_each_batch_entry_has_its_own_start(queries):
    def attend(query, new, past, starts):
        cache = ops.slice_axis(write_cache(past, new, starts, length=150), 2, 0, 140)
        return ops.attention(query, cache, cache, scale=0.3)

    check(attend, (4, 3, queries, 8), (4, 1, queries, 8), (4, 1, 100, 8), np.array([100, 0, 37, 130]))


def guarded(query, key, value, mask):
    """As PyTorch exports attention."""
    weights = ops.softmax(query @ ops.move_axis(key, 2, 3) + mask)
    return ops.where(ops.equal(weights, weights), weights, 0) @ value


@pytest.mark.parametrize("queries", [4, 40])
def test_a_guard_against_nan_costs_no_second_reading(queries):
    query, key, value, mask = normal(1, 2, queries, 8), normal(1, 2, 300, 8), normal(1, 2, 300, 5), normal(queries, 300)
    mask[0], mask[1, 290], query[0, 0, 2, 3], value[0, 1, 7, 2] = -np.inf, np.inf, np.nan, np.nan
    inputs = [ops.input(name, array.shape) for name, array in zip("qkvm", (query, key, value, mask), strict=True)]
    graph = fw.optimize(fw.Graph(inputs, guarded(*inputs)))
    assert [step.kind for step in lower(graph, MACHINES["avx2"]).steps if inputs[2] in step.inputs] == [
        "tiled_attention"
    ]
    (result,) = check(lambda *operands: fw.ir.inline(graph, operands), query, key, value, mask)
    assert np.isnan(result).sum() == queries


@pytest.mark.parametrize("avoided", [(), ["mask_blocks"]])
@pytest.mark.parametrize("kind", ["added", "boolean"])
def test_skipping_hidden_blocks_loses_no_nan(kind, avoided):
    seen = np.tri(230, dtype=bool) & ~np.tri(230, k=-150, dtype=bool)
    mask, value = seen if kind == "boolean" else np.where(seen, 0, -np.inf).astype(np.float32), normal(1, 2, 230, 8)
    value[0, 0, 200, 1] = np.nan
    with overriding(avoid=avoided):
        (result,) = check(lambda *xs: ops.attention(*xs, scale=0.5), (1, 2, 230, 8), (1, 2, 230, 8), value, mask)
    assert np.isnan(result).sum() == 230
