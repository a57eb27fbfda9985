"""Convolution by im2col: the GEMM driver packs each window into a row, for a microkernel that needs whole rows."""

from __future__ import annotations

from fusewright.codegen.language import Buffer, let, loop, mark, unflatten
from fusewright.ir import Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.conv.input_bands import Placement, copy_window
from fusewright.kernels.gemm.driver import WEIGHTS, LeftOperand, run_gemm
from fusewright.kernels.gemm.microkernel import Microkernel
from fusewright.kernels.gemm.tiles import product_dtype
from fusewright.kernels.tasks import Part
from fusewright.machine.variants import variant

IM2COL = variant("im2col", "Copies each window of a convolution into a row of a matrix.")


@primitive
def im2col_conv(
    x: Value, *weights: Value, shape: Shape, placement: Placement, microkernel: Microkernel, depth: int, fill: int
) -> TensorType:
    """Of an NHWC image, whose padding holds `fill`. So does the rest of each row, up to `depth`."""
    return TensorType(product_dtype(x.dtype), shape)


def _window_size(node: Node) -> Dimension:
    return product(node.attributes["placement"].window) * node.inputs[0].shape[-1]


@kernel(im2col_conv, in_memory=WEIGHTS, flops=lambda node: 2 * node.output.size * _window_size(node))
def convolve(
    context: KernelContext, *, shape: Shape, placement: Placement, microkernel: Microkernel, depth: int, fill: int
) -> None:
    x, windows = context.inputs[0], shape[:-1]

    def pack(matrix: Shape, block: Part, target: Buffer) -> None:
        for row in loop(block[1]):
            pack_row(let(block[0] + row, product(windows)), target + row * depth)

    def pack_row(row: Dimension, target: Buffer) -> None:
        mark(IM2COL)
        image, *at = map(let, unflatten(row, windows), windows)
        corner = tuple(
            place * step - low for place, step, low in zip(at, placement.strides, placement.low, strict=True)
        )
        copy_window(context.machine, x, image, corner, placement.window, placement.dilations, fill, target)
        for rest in loop(depth - _window_size(context.node)):
            target[depth - 1 - rest] = fill

    run_gemm(context, microkernel, LeftOperand((), product(windows), depth, x.dtype, None, pack))
