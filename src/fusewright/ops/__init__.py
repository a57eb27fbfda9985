"""Builders for graphs. Calling an op adds a node: `ops.relu(ops.matmul(x, weights) + bias)`."""

from fusewright.ops.activations import (
    clip,
    elementwise_composite,
    elu,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    relu,
    silu,
    softplus,
)
from fusewright.ops.algebra import determinant, einsum
from fusewright.ops.block_matmul import block_matmul
from fusewright.ops.control import branch, decided_size, fail, if_else, loop, opaque, while_loop
from fusewright.ops.elementwise import (
    absolute,
    acos,
    acosh,
    add,
    as_dtype,
    asin,
    asinh,
    atan,
    atanh,
    bitcast,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    is_nan,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    modulo,
    multiply,
    negative,
    power,
    remainder,
    round,
    shift_left,
    shift_right,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    subtract,
    tan,
    tanh,
    where,
)
from fusewright.ops.fixed_point import (
    leading_zeros,
    quantize_half_away,
    requantize,
    rounding_high_multiply,
    rounding_shift_right,
)
from fusewright.ops.fourier import fourier_transform
from fusewright.ops.indexing import (
    argsort,
    checked_index,
    gather,
    gather_elements,
    packed_positions,
    scatter,
    true_positions,
)
from fusewright.ops.linear import matmul
from fusewright.ops.movement import (
    along_axis,
    assume_shape,
    broadcast_to,
    concatenate,
    flattened,
    flip,
    full,
    move_axis,
    pad,
    reshape,
    reshaped,
    slice,
    slice_axis,
    squeeze,
    stack,
    tile,
    transpose,
    unsqueeze,
    with_shape,
)
from fusewright.ops.normalisation import attention, batch_norm, layer_norm, log_softmax, rms_norm, softmax
from fusewright.ops.packed import dynamic_quantize, packed_matmul, unpack_bits
from fusewright.ops.quantised import dequantize, dequantize_blocks, integer_conv, integer_matmul, quantize
from fusewright.ops.recurrent import recurrent
from fusewright.ops.reductions import (
    argmax,
    argmin,
    cumulative,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_product,
    reduce_sum,
)
from fusewright.ops.resize import resize
from fusewright.ops.sampling import grid_sample, sample
from fusewright.ops.selection import non_max_suppression, top_k, unique
from fusewright.ops.sources import as_size, as_value, constant, constant_op, dimensions, input, iota
from fusewright.ops.windows import average_pool, conv, conv_transpose, max_pool, sum_pool
