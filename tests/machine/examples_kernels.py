"""Examples of the variants of products, convolutions, attention and reductions."""

import numpy as np
from machines import integers
from support import normal
from variant_examples import example

from fusewright import ops
from fusewright.ops.movement import slice_axis


def convolution(shape, filters, **placement):
    return lambda x: ops.conv(x, normal(*filters), **placement), normal(*shape)


def integer_convolution(shape, filters, **placement):
    x, weights = ((normal(*sizes) * 12).astype(np.int8) for sizes in (shape, filters))
    return lambda x: ops.integer_conv(x, weights, np.array(3, np.int8), **placement), x


def integer_product():
    weights = (normal(128, 45) * 12).astype(np.int8)
    return lambda x: ops.integer_matmul(x, weights, np.array(3, np.int8)), (normal(13, 128) * 12).astype(np.int8)


example("int8_quads")(integer_product)
example("int8_signed_quads")(integer_product)
example("int16_sums")(integer_product)
example("int16_inner_product")(integer_product)
example("im2col", "int16_sums")(lambda: integer_convolution((2, 13, 9, 8), (20, 13, 3, 3), strides=2, low=1))
example("integer_winograd")(lambda: integer_convolution((2, 14, 9, 11), (20, 14, 3, 3), low=1))
example("depthwise_bytes_as_floats")(lambda: integer_convolution((1, 19, 9, 8), (19, 1, 3, 3), groups=19, low=1))
example("winograd_direct_patch", "winograd")(lambda: convolution((2, 21, 9, 11), (20, 21, 3, 3), low=1))
example("tap_by_tap")(lambda: convolution((2, 20, 9, 7), (21, 20, 3, 3), dilations=(5, 8), low=(5, 8), high=(5, 8)))
example("winograd")(lambda: convolution((2, 40, 13, 11), (21, 40, 3, 3), low=1, high=1))
example("winograd_segments", "winograd")(lambda: convolution((2, 40, 50), (21, 40, 7), low=3, high=3))
example("winograd_phases", "winograd")(lambda: convolution((1, 24, 21, 18), (21, 24, 5, 4), strides=2, low=1, high=1))
example("winograd_shared_transform", "winograd")(lambda: convolution((1, 64, 8, 8), (130, 64, 3, 3), low=1, high=1))


@example("rows_from_codes")
def packed_weights():
    weights, scales = integers(np.uint8, 45, 3, 16), normal(45, 3)
    return lambda x: ops.packed_matmul(x, weights, scales), normal(9, 96)


@example("16_bit_weights")
@example("16_bit_weights", "rows_from_codes")
def bfloat16_weights():
    weights = (normal(96, 45).view(np.uint32) & 0xFFFF0000).view(np.float32)
    return lambda x: x @ weights, normal(9, 96)


@example("depth_blocks")
@example("float_inner_product")
@example("float_inner_product", "depth_blocks")
def deep_dense_layer():
    return lambda x: x @ normal(640, 75), normal(23, 640)


@example("split_depth")
@example("panels_packed_in_tasks")
@example("panels_packed_in_tasks", "depth_blocks")
def deep_product():
    return ops.matmul, normal(11, 960), normal(960, 83)


@example("matmul_as_reduction")
def two_operands():
    return ops.matmul, normal(5, 70), normal(70, 19)


@example("vector_within_a_row")
def relative_shift():
    def shifted(x):
        padded = ops.reshape(ops.pad(x, low=(0, 0, 1), high=(0, 0, 0)), shape=(2, 74, 37))
        return slice_axis(ops.reshape(slice_axis(padded, 1, 1, 74), shape=x.shape), 2, 0, 37)

    return shifted, normal(2, 37, 73)


@example("interleaved_epilogue")
def dense_layer():
    return lambda x: ops.tanh(x @ normal(20, 24) + normal(24)), normal(47, 20)


@example("fused_bands")
def pooled_convolution():
    return lambda x: ops.max_pool(ops.conv(x, normal(11, 3, 3, 3)), window=3, strides=2), normal(2, 3, 24, 15)


@example("few_queries")
def attention():
    return lambda *operands: ops.attention(*operands, scale=0.3), normal(1, 4, 3, 12), *normal(2, 1, 2, 150, 12)


@example("two_stage_reduction")
def column_sums():
    return lambda x: ops.reduce_sum(x, axes=0), normal(60, 37)


@example("nhwc_group_norm")
def group_norm():
    def layers(x):
        image = ops.reshape(ops.conv(x, normal(12, 3, 1, 1)), shape=(2, 4, -1))
        return ops.layer_norm(image, axes=2)

    return layers, normal(2, 3, 7, 9)


@example("swapped_matmul")
def transposed_right_operand():
    return lambda a, b: a @ ops.move_axis(b, 0, 1), normal(5, 70), normal(33, 70)


@example("transposed_rows_in_place")
@example("register_transpose")
def transposed_left_operand():
    return lambda x: ops.move_axis(x, 0, 1) @ normal(70, 19), normal(70, 37)


@example("shuffled_loads")
def strided_slice():
    return lambda x: ops.slice(x, starts=(0, 1), sizes=(3, 35), steps=(1, 2)), normal(3, 71)


@example("gather_as_view")
def upsampling():
    return lambda x: ops.gather(x, np.arange(3 * 19) // 3, axis=1), normal(5, 19)


@example("broadcast_in_two_steps")
def tiling():
    return lambda x: ops.broadcast_to(x, shape=(5, 7, 9, 3)), normal(1, 7, 1, 3)


@example("rows_in_lanes")
def short_rows():
    return lambda x: ops.softmax(x) * ops.reduce_max(x, axes=-1, keepdims=True), normal(2, 37, 3)


@example("planar_depthwise")
@example("separable_pool")
def wide_pool():
    return lambda x: ops.max_pool(x, window=(5, 7), strides=(1, 2), low=2, high=(2, 3)), normal(2, 3, 14, 41)


example("planar_conv")(lambda: convolution((2, 3, 9, 75), (11, 3, 3, 3), strides=2, low=1, high=1))
example("mish")(lambda: (lambda x: x * ops.tanh(ops.softplus(x)), normal(300) * 10))
example("float16_instructions")(lambda: (lambda x: ops.cast(x * 99, dtype=np.float16), normal(300)))


@example("16_bit_weights", "float16_instructions")
def float16_weights():
    return lambda x: x @ normal(96, 45).astype(np.float16).astype(np.float32), normal(9, 96)


example("wide_vectors")(lambda: (lambda x: ops.softmax(ops.gelu(x)) * ops.reduce_sum(x, axes=0), normal(5, 333)))


@example("interleaved_axis")
def colours_last():
    return lambda x: ops.move_axis(ops.relu(x), 1, -1), normal(2, 3, 9, 37)


example("column_softmax")(lambda: (lambda x: ops.softmax(x, axis=1) + ops.log_softmax(x, axis=0), normal(3, 70, 5, 37)))
example("winograd_slices", "winograd")(lambda: convolution((2, 12, 5, 9, 11), (20, 12, 3, 3, 3), low=1, high=1))
example("winograd", "winograd_slices")(lambda: convolution((2, 24, 9, 3, 5), (20, 24, 3, 1, 1)))


@example("stored_layout", "winograd")
def phases_as_channels():
    def layers(x):
        phases = [ops.slice(x, starts=(0, 0, 0, start), sizes=(2, 9, 7, 18), steps=(1, 1, 1, 2)) for start in (0, 1)]
        return ops.conv(ops.concatenate(*phases, axis=1), normal(20, 18, 3, 3))

    return layers, normal(2, 9, 7, 36)


@example("stored_layout")
def segmentation_head():
    def layers(x):
        return ops.resize(ops.conv(x, normal(5, 4, 3, 3)), axes=(2, 3), sizes=(17, 40), mode="linear")

    return layers, normal(2, 4, 7, 9)
