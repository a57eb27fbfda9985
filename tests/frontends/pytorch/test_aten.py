"""Each converter against eager PyTorch. A group of ops is one graph, since tracing costs more than the ops."""

import pytest
import torch
from torch.nn import functional as f
from torch_checks import assert_like_eager


def arithmetic(x, n):
    names = "abs acos asinh atan ceil cos cosh erf exp exp2 expm1 floor log log10 log1p log2 neg reciprocal round rsqrt"
    odd = torch.cat([x.flatten(), torch.tensor([0.0, torch.inf, -torch.inf, torch.nan])])
    return (
        [getattr(torch, name)(odd) for name in f"{names} sigmoid sign sqrt tanh trunc isnan isinf".split()],
        [x.add(n, alpha=2), 2 - x, n / 4, n * 0.5, n // 3, n % 3, n.fmod(3), n.div(-2, rounding_mode="trunc")],
        [
            x // 0.3,
            x % -0.7,
            x**2,
            2**x,
            odd**0.5,
            n**2,
            x.double() * 0.1,
            x.half() * 0.1,
            x * torch.tensor(2.0).double(),
        ],
        [x.clamp(min=0), n.clamp(-1.5, 2), x.clamp(x * 0, x.abs()), torch.maximum(x, n), odd.nan_to_num()],
        [torch.atan2(odd[-8:, None], torch.cat([odd, -odd])), n << 2, n >> 1, (x > 0) < (n > 0)],
        [x < n, n >= 0.5, n != 1, (n > 0) + (x > 0), (n > 0) * (x > 0), ~n, n & 6, x.logical_and(n), n * True],
        [
            torch.where(x > 0, n, x),
            x.masked_fill(n > 0, -torch.inf),
            (x * 90).to(torch.uint8),
            x.bool(),
            x / x.shape[1],
        ],
    )


def activations(x, n):
    plain = f.relu, f.relu6, f.elu, f.selu, f.gelu, f.silu, f.mish, f.hardswish, f.hardsigmoid, f.softplus, f.logsigmoid
    others = f.celu(x, 0.5), f.gelu(x, approximate="tanh"), f.leaky_relu(x, 0.2), f.prelu(x, x[0, :, 0])
    return [each(x * 4) for each in plain], others, x.softmax(1), x.log_softmax(-1), f.normalize(x), f.glu(x, 1)


def reductions(x, n):
    return (
        [x.sum(), x.sum((0, 2), True), (n > 0).sum(1), x.mean(-1), x.prod(1), x.amax((1, 2)), x.min(), n.cumsum(1)],
        [*x.max(1), *x.min(-1, True), x.argmax(), x.argmin(1), (n > 2).any(), (n > -4).all(1), x.cumprod(0)],
        [x.var(), x.std(1), *torch.var_mean(x, (0, 1), correction=0, keepdim=True), x.logsumexp(2), x.norm(dim=1)],
        [*x.sort(1, True), *x.topk(2), *x.topk(2, 1, False), n.argsort(stable=True)],
    )


def movement(x, n):
    size = x.shape[2]
    results = (
        *(x[:, 1:-1, ::2], x[..., -2:], x[:, 3:1], x[-1], x[..., : size // 2], x[None, :, :1].squeeze((0, 1, 2))),
        *(
            *x.chunk(2, 1),
            x.flip(0, 2),
            x.roll((2, -5), (2, 1)),
            x.roll(3),
            x.repeat(2, 1, 2, 1),
            x.unfold(2, 3, 2),
            x.triu(1),
        ),
        *(torch.cat([x, n, torch.empty(0)], 1), torch.stack([x, x], -1), x.permute(2, 0, -2).reshape(-1, 2)),
        *(f.pad(x, (1, -1, 2, 0), value=3), f.pad(x, (2, 1), "reflect"), f.pad(x, (2, 1), "replicate")),
        *(torch.arange(size), torch.arange(size, 1, -2), torch.arange(0, 1, 0.3), x.new_full((size,), 0.1)),
        *(torch.ones_like(n), torch.eye(size), x[:1].expand(3, -1, -1), x.repeat_interleave(2, 1)),
    )
    return [result + 1 for result in results]


def indexing(x, n):
    rows, columns, inside = n[0, 0] % 2, n[0, 1] % 4 - 2, n % 4
    distinct = torch.arange(3, 0, -2)
    sliced, strided, put, masked = x.clone(), x.clone(), x.clone(), x.clone()
    sliced[:, 1:3], strided[..., 1::2], put[:, distinct], masked[x > 0] = 5, x[..., :1], x[:, :2] * 2, 9
    sliced[0, -1] = x[1, 0]
    results = (
        *(x[rows], x[:, columns], x[rows, :, columns], x[:, columns, rows], x[:, columns[:, None], rows]),
        *(x.gather(1, inside), x.index_select(1, rows), f.embedding(inside, x[0]), sliced, strided, put, masked),
        *(x.scatter(1, inside[:, :1], 2.5), x.scatter_add(1, inside, x), x.scatter_reduce(1, inside, x, "amax")),
        *(x.index_put((rows, columns), x[0, 0], accumulate=True), x.index_add(1, distinct, x[:, :2])),
    )
    return [result + 1 for result in results]


def layers(x, n):
    image, weights = x[:, :, None] * x[..., None], torch.linspace(-1, 1, 72).sin().view(4, 2, 3, 3)
    vector, mask = weights[:, 0, 0, 0], n[0, 0] > n[0, 1, :, None]
    heads = image.transpose(1, 3).contiguous().transpose(1, 2)
    return (
        [f.conv2d(image, weights, vector, 2, 1, 1, 2), f.conv1d(x, weights[:, :, 0], padding="same", groups=2)],
        [f.conv_transpose2d(image, weights, None, 2, 1, 1), f.linear(x.mT, weights.view(18, 4)), x @ x.mT],
        [f.max_pool2d(image, 2, ceil_mode=True), f.max_pool1d(x, 3, 1, 1), f.avg_pool3d(image, 2)],
        [f.avg_pool2d(image, 3, 2, 1, count_include_pad=False), f.adaptive_avg_pool2d(image, 1)],
        [f.batch_norm(x, vector, vector.abs() + 1), f.group_norm(image, 2, vector, vector), f.instance_norm(image)],
        [
            f.layer_norm(x.mT, (4,), vector),
            f.rms_norm(x.mT, (4,)),
            torch.addmm(vector, x[0], x[1].t(), beta=2, alpha=3),
        ],
        [f.scaled_dot_product_attention(heads, heads, heads, *each) for each in [(), (mask,), (None, 0.0, True)]],
        [f.interpolate(image, scale_factor=2), f.interpolate(image, (4, 9), mode="bilinear")],
        [f.grid_sample(image, image[..., :2], align_corners=False), f.pixel_shuffle(image, 2)],
    )


def arguments(size):
    return lambda: [torch.randn(2, 4, size), torch.randint(-5, 6, (2, 4, size))]


@pytest.mark.parametrize("group", [arithmetic, activations, reductions, movement, indexing, layers])
def test_fixed_sizes(group):
    assert_like_eager(group, arguments(5), target="interpreter")


@pytest.mark.parametrize("group", [movement, indexing, layers])
def test_open_sizes(group):
    def open_size(size):
        def make():
            tensors = arguments(size)()
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 2)
            return tensors

        return make

    torch.compiler.reset()
    assert_like_eager(group, open_size(7), open_size(9), target="interpreter")
