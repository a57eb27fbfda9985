"""Windows that keep channels apart, on channels-last images: depthwise convolution and pooling."""

from __future__ import annotations

from typing import Any

from fusewright import ops
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.language import (
    Buffer,
    Variable,
    flatten,
    let,
    local,
    loop,
    loops,
    multiply_add,
    ramp_in,
    vectors,
)
from fusewright.kernels.scalars import SCALARS
from fusewright.kernels.splitting import each, share, split, tasks_wanted
from fusewright.kernels.staging import Placement, Stage
from fusewright.kernels.work import Bands, Work, Writer, kernel, typical
from fusewright.ops.reductions import identity_element

LONGEST_UNROLLED_WINDOW = 7


@primitive
def depthwise(
    x: Value, weights: Value | None = None, *, shape: Shape, placement: Placement, combiner: str = "add"
) -> TensorType:
    """Combines each window, after multiplying by `weights` of [*window, channels] if there are any."""
    return TensorType(x.dtype, shape)


def _block_width(work: Work, width: Dimension) -> int:
    """How many neighbouring windows to keep in registers, which lets them share their loads."""
    pixels = typical(width, 240)
    return min(range(1, work.machine.registers // 2 + 1), key=lambda block: -(-pixels // block) * max(block + 2, 6))


def _bands(work: Work, most: Dimension, *, shape: Shape, placement: Placement, combiner: str) -> Bands:
    (x, weights), lanes, channels = work.inputs, work.machine.lanes, shape[-1]
    block, identity = _block_width(work, shape[-2]), identity_element(combiner, x.dtype)
    line, taps, step, gap = len(shape) == 3, placement.window[-1], placement.strides[-1], placement.dilations[-1]
    exact = not line and shape[-2] % block == 0
    stage = Stage(work.machine, x, placement, most, identity, 0 if exact else block * step * channels)
    unrolled = taps if isinstance(taps, int) and taps <= LONGEST_UNROLLED_WINDOW else 1

    def windows(corner: Buffer, channel: Dimension, results: Buffer, width: int) -> None:
        totals = [Variable(identity, x.dtype, width) for _ in range(block)]
        for *outer, start in loops((*placement.window[:-1], taps // unrolled)):
            spans = zip((*outer, start * unrolled), placement.dilations, stage.strides, strict=True)
            row = corner + sum(position * spacing * stride for position, spacing, stride in spans)
            first = flatten((*outer, start * unrolled, channel), (*placement.window, channels))
            factors = [weights.memory[first + tap * channels] for tap in range(unrolled)] if weights else []
            uses = [(pixel * step + tap * gap, pixel, tap) for pixel in range(block) for tap in range(unrolled)]
            loaded: dict[int, Any] = {}
            for place, pixel, tap in sorted(uses):
                if place not in loaded:
                    loaded[place] = row[place * channels + channel]
                total = totals[pixel]
                if weights:
                    total.value = multiply_add(loaded[place], factors[tap], total.value)
                else:
                    total.value = SCALARS[getattr(ops, combiner)](total.value, loaded[place])
        for pixel, total in enumerate(totals):
            results.store(pixel * lanes, total.value)

    def band(image: Dimension, first: Dimension, count: Dimension, write: Writer) -> None:
        corner, results = stage(image, first, count), local(x.dtype, block * lanes)
        *sizes, width = (count, *shape[2:-1])
        for *outer, number in loops((*sizes, ceil_divide(width, block))):
            spans = zip((*outer, number * block), placement.strides, stage.strides, strict=True)
            here = corner + sum(position * stride * size for position, stride, size in spans)
            for channel in vectors(channels, lanes):
                used = lanes if ramp_in(channel) else 1
                windows(here, channel, results, used)
                for pixel in loop(block if exact else minimum(block, width - number * block)):
                    top, *rest = (*outer, let(number * block + pixel, width))
                    write(flatten((image, first + top, *rest, channel), shape), results.load(pixel * lanes, used))

    return band


def _takes_bands(node: Node, feeder: Node) -> bool:
    """Pooling takes a convolution's bands, at the price of computing again the rows that bands share."""
    return node.inputs[1] is None and feeder.inputs[1] is not None


@kernel(
    depthwise,
    in_memory=[1],
    bands=_bands,
    takes_bands=_takes_bands,
    flops=lambda node: node.output.size * product(node.attributes["placement"].window) * len(node.operands),
)
def slide(work: Work, *, shape: Shape, placement: Placement, combiner: str) -> None:
    x, machine = work.inputs[0], work.machine
    cycles = product(shape) * (product(placement.window) + 8) // machine.lanes // 2
    budget = machine.level2_bytes // 8
    if x.feeder:
        cycles, budget = (
            cycles
            + x.value.size * product(x.feeder.node.inputs[1].shape) // maximum(shape[-1], 1) // machine.lanes // 2,
            machine.level2_bytes,
        )
    row_bytes = maximum(placement.strides[0] * product(x.shape[2:]) * x.dtype.itemsize, 1)
    most = maximum(budget // row_bytes, 2 * placement.window[0])
    rows = split(shape[1], 1, tasks_wanted(machine, cycles, shape[0], 1), most, machine.threads)
    band = _bands(work, rows.largest, shape=shape, placement=placement, combiner=combiner)
    for (image, _), (first, count) in share(machine, cycles, each(shape[0]), rows):
        band(image, first, count, work.write)
