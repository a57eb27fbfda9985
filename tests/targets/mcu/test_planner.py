"""The size of the arena."""

from collections import Counter

import numpy as np
import pytest
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.targets.mcu.lower.arena import plan_arena
from fusewright.targets.mcu.lower.pipeline import lower_to_tasks

IMAGE_BYTES = 64 * 16 * 8 * 4


def conv(x, filters, seed=0):
    return ops.conv(x, normal(filters, x.shape[1], 3, 3, seed=seed), low=1, high=1)


def chain():
    """Each of its inner images takes `IMAGE_BYTES`."""
    x = ops.input("x", (1, 1, 64, 16))
    y = ops.relu(conv(x, 8))
    y = ops.max_pool(ops.relu(y + conv(ops.relu(conv(y, 8)), 8, seed=1)), window=3, strides=2, low=1, high=1)
    return fw.Graph([x], ops.reduce_mean(conv(y, 32), axes=(2, 3)))


def test_a_chain_holds_less_than_half_of_any_of_its_images():
    assert fw.emit_c(chain()).arena_bytes < IMAGE_BYTES / 2


def test_no_row_is_computed_twice():
    graph, tasks = lower_to_tasks(chain(), has_dsp=False)
    calls = plan_arena(tasks, graph.inputs, list(graph.outputs.values()), {}).schedule.calls
    assert set(Counter(calls).values()) == {1}


def test_an_output_takes_the_place_of_the_rows_that_were_read():
    x = ops.input("x", (1, 64, 16, 8))
    y = ops.move_axis(conv(ops.move_axis(x, -1, 1), 8), 1, -1)
    assert fw.emit_c(fw.Graph([x], y)).arena_bytes < 1.15 * IMAGE_BYTES


def test_elementwise_steps_work_in_place():
    x = ops.input("x", (1000,))
    assert fw.emit_c(fw.Graph([x], ops.tanh(x - ops.reduce_max(x)))).arena_bytes < 4100


def test_the_operand_that_needs_most_memory_goes_first():
    x = ops.input("x", (1, 4))
    large, costly = ops.tanh(x @ normal(4, 1000)), ops.tanh(x @ normal(4, 2000)) @ normal(2000, 1)
    joined = ops.cumulative(ops.concatenate(large, costly, axis=1), axis=1, combiner="add")
    assert fw.emit_c(fw.Graph([x], joined)).arena_bytes < 2200 * 4


def test_a_limit_names_what_is_alive_at_the_peak():
    x = ops.input("samples", (1, 500), np.float32)
    graph = fw.Graph([x], {"scores": x @ normal(500, 300)})
    needed = fw.emit_c(graph).arena_bytes
    assert fw.emit_c(graph, max_ram=needed).arena_bytes == needed
    with pytest.raises(fw.Error, match=rf"needs {needed:,} bytes(.|\n)*2,000  samples(.|\n)*1,200  scores"):
        fw.emit_c(graph, max_ram=needed - 1)
