"""Frozen TensorFlow graphs, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from support import assert_close, normal, run
from tensorboard.compat.proto import graph_pb2
from tensorboard.util.tensor_util import make_tensor_proto
from torch.nn import functional

import fusewright as fw

FLOAT, INT32, BOOL = 1, 3, 10


class Frozen:
    """`frozen.Relu(x)` adds a node and returns its name. Operands that are not names become constants."""

    def __init__(self, folder):
        self.folder, self.proto = folder, graph_pb2.GraphDef()

    def __getattr__(self, op):
        def add(*operands, name=None, **attributes):
            inputs = [item if isinstance(item, str) else self.constant(item) for item in operands]
            node = self.proto.node.add(name=name or f"n{len(self.proto.node)}", op=op, input=inputs)
            for key, item in attributes.items():
                field = node.attr[key]
                if key in ("dtype", "DstT", "T", "Tout"):
                    field.type = item
                elif key == "value":
                    field.tensor.CopyFrom(item)
                elif key == "shape":
                    field.shape.SetInParent()
                    for size in item:
                        field.shape.dim.add(size=size)
                elif isinstance(item, list):
                    field.list.i.extend(item)
                else:
                    kind = {bool: "b", int: "i", float: "f", str: "s"}[type(item)]
                    setattr(field, kind, item.encode() if kind == "s" else item)
            return node.name

        return add

    def constant(self, data):
        return self.Const(value=make_tensor_proto(data))

    def input(self, *shape, name="x"):
        return self.Placeholder(name=name, dtype=FLOAT, shape=shape)

    def load(self, suffix=".pb", **options):
        path = self.folder / f"model{suffix}"
        text = suffix == ".pbtxt"
        path.write_bytes(text_format.MessageToBytes(self.proto) if text else self.proto.SerializeToString())
        return fw.load(path, **options)

    def result(self, x, target="interpreter", **options):
        (result,) = run(self.load(**options), {"x": x}, target)
        return result


@pytest.fixture
def tf(tmp_path):
    return Frozen(tmp_path)


def nchw(array):
    return torch.from_numpy(array).permute(0, 3, 1, 2)


def nhwc(tensor):
    return tensor.permute(0, 2, 3, 1).numpy()


def oihw(weights):
    return torch.from_numpy(weights).permute(3, 2, 0, 1)


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
def test_cnn_with_an_unknown_batch(tf, suffix, target):
    x, filters, depthwise, dense = normal(2, 8, 7, 3), normal(3, 3, 3, 4), normal(2, 2, 4, 2), normal(32, 5) / 9
    bias, scale, offset, mean, variance = *normal(4, 4), normal(4) ** 2 + 1
    y = tf.BiasAdd(tf.Conv2D(tf.input(-1, 8, 7, 3), filters, strides=[1, 2, 2, 1], padding="SAME"), bias)
    y = tf.Relu6(tf.FusedBatchNormV3(y, scale, offset, mean, variance, epsilon=0.01, is_training=False))
    y = tf.DepthwiseConv2dNative(y, depthwise, strides=[1, 1, 1, 1], padding="VALID")
    y = tf.AvgPool(y, ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="SAME")
    batch = tf.StridedSlice(tf.Shape(y), [0], [1], [1], shrink_axis_mask=1)
    tf.Softmax(tf.MatMul(tf.Reshape(y, tf.Pack(batch, -1)), dense.T.copy(), transpose_b=True))
    want = functional.conv2d(functional.pad(nchw(x), (1, 1, 0, 1)), oihw(filters), torch.tensor(bias), stride=2)
    want = functional.batch_norm(want, *map(torch.tensor, (mean, variance, scale, offset)), eps=0.01).clamp(0, 6)
    want = functional.conv2d(want, oihw(depthwise.reshape(2, 2, 1, 8)), groups=4)
    want = torch.tensor(nhwc(functional.avg_pool2d(want, 2, ceil_mode=True)).reshape(2, -1) @ dense).softmax(1)
    assert_close(tf.result(x, target, suffix=suffix), want.numpy())


def test_channels_first_with_explicit_padding(tf):
    x, filters, bias, first = normal(1, 3, 8, 8), normal(3, 3, 3, 8), normal(8), {"data_format": "NCHW"}
    placed = {"strides": [1, 1, 1, 1], "dilations": [1, 1, 2, 1], "explicit_paddings": [0, 0, 0, 0, 2, 2, 1, 1]}
    y = tf.BiasAdd(tf.Conv2D(tf.input(*x.shape), filters, padding="EXPLICIT", **placed, **first), bias, **first)
    tf.MaxPool(y, ksize=[1, 1, 3, 2], strides=[1, 1, 2, 2], padding="VALID", **first)
    want = functional.conv2d(torch.tensor(x), oihw(filters), torch.tensor(bias), padding=(2, 1), dilation=(2, 1))
    assert_close(tf.result(x), functional.max_pool2d(want, (3, 2), 2).numpy())


def test_transposed_conv_then_local_response_norm(tf):
    x, filters = normal(1, 3, 3, 2), normal(3, 3, 6, 2)
    y = tf.Conv2DBackpropInput([1, 6, 6, 6], filters, tf.input(*x.shape), strides=[1, 2, 2, 1], padding="SAME")
    tf.LRN(y, depth_radius=2, alpha=0.1, beta=0.75, bias=2.0)
    want = functional.conv_transpose2d(nchw(x), oihw(filters), stride=2)[..., :6, :6]
    assert_close(tf.result(x), nhwc(functional.local_response_norm(want, 5, 0.5, 0.75, 2)))


def test_unrolled_lstm_becomes_one_layer(tf, target):
    x, kernel, bias = normal(2, 5, 3), normal(7, 16) / 2, normal(16)
    steps = tf.Unpack(tf.input(-1, 5, 3), axis=1, num=5)
    batch = tf.Slice(tf.Shape("x"), [0], [1])
    hidden = memory = tf.Fill(tf.ConcatV2(batch, [4], 0), 0.0)
    weights, offsets = tf.Identity(kernel), tf.Identity(bias)
    h = c = np.zeros((2, 4), np.float32)
    for time in range(5):
        gates = tf.Split(
            1, tf.BiasAdd(tf.MatMul(tf.ConcatV2(f"{steps}:{time}", hidden, 1), weights), offsets), num_split=4
        )
        kept = tf.Mul(memory, tf.Sigmoid(tf.Add(f"{gates}:2", 1.0)))
        memory = tf.Add(kept, tf.Mul(tf.Sigmoid(gates), tf.Tanh(f"{gates}:1")))
        hidden = tf.Mul(tf.Tanh(memory), tf.Sigmoid(f"{gates}:3"))
        i, j, f, o = np.split(np.hstack([x[:, time], h]) @ kernel + bias, 4, 1)
        c = c / (1 + np.exp(-f - 1)) + np.tanh(j) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    assert_close(tf.result(x, target), h)
    assert [node.op.name for node in fw.optimize(tf.load()).nodes].count("recurrent") == 1


def noise(tf):
    return tf.Add(tf.Mul(tf.RandomUniform(tf.Shape("x"), dtype=FLOAT), tf.Sub(1.0, 0.0)), 0.0)


def by_floor(tf, x):
    keep = tf.input(name="keep_prob")
    return tf.Mul(tf.RealDiv(x, keep), tf.Floor(tf.Add(keep, noise(tf))))


def by_cast(tf, x):
    rate = tf.Sub(1.0, tf.input(name="keep_prob"))
    return tf.Mul(tf.Mul(x, tf.RealDiv(1.0, tf.Sub(1.0, rate))), tf.Cast(tf.GreaterEqual(noise(tf), rate), DstT=FLOAT))


def by_select(tf, x):
    return tf.SelectV2(tf.GreaterEqual(noise(tf), 0.2), tf.Mul(x, 1.25), 0.0)


@pytest.mark.parametrize("dropout", [by_floor, by_cast, by_select])
def test_dropout_is_removed_under_any_name(tf, dropout):
    tf.Neg(dropout(tf, tf.input(-1, 3)), name="dropout/but_not_really")
    assert [node.op.name for node in tf.load().nodes] == ["negative"]
    assert_close(tf.result(normal(2, 3)), -normal(2, 3))


def test_noise_that_is_not_dropout_is_refused(tf):
    tf.SelectV2(tf.GreaterEqual(noise(tf), 0.2), tf.Mul(tf.input(3), 3.0), 0.0)
    with pytest.raises(fw.Error, match="RandomUniform"):
        tf.load()


@pytest.mark.parametrize("training", [False, True])
def test_a_condition_with_a_default_takes_that_side(tf, training):
    flag = tf.Identity(tf.PlaceholderWithDefault(training, dtype=BOOL, shape=[]))
    marker = tf.Switch(flag, flag)
    tf.Identity(marker)
    otherwise, then = tf.Neg(tf.Switch(tf.input(2), flag)), tf.Identity([7.0, 7.0], "^" + tf.Identity(f"{marker}:1"))
    tf.Merge(otherwise, then)
    graph = tf.load()
    assert run(graph, {} if training else {"x": [1, 2]}, "interpreter")[0].tolist() == [[-1, -2], [7, 7]][training]


@pytest.mark.parametrize(
    ("begin", "end", "strides", "masks", "index"),
    [
        ([1, -3], [9, -1], [1, 1], {}, np.s_[1:9, -3:-1]),
        ([0, 2], [0, 0], [1, -1], {"ellipsis_mask": 1, "end_mask": 2}, np.s_[..., 2::-1]),
        ([0, -1, 0], [0, 0, 3], [1, 1, 2], {"new_axis_mask": 1, "shrink_axis_mask": 2}, np.s_[None, -1, 0:3:2]),
        ([2], [1], [1], {}, np.s_[2:1]),
        ([-99], [-99], [-2], {"begin_mask": 1}, np.s_[:-99:-2]),
    ],
)
@pytest.mark.parametrize("shape", [(3, 4, 5), (-1, -1, -1)])
def test_strided_slice(tf, shape, begin, end, strides, masks, index):
    tf.StridedSlice(tf.input(*shape), begin, end, strides, **masks)
    assert_close(tf.result(normal(3, 4, 5)), normal(3, 4, 5)[index])


@pytest.mark.parametrize(
    ("build", "oracle"),
    [
        (lambda tf, x: tf.Tile(x, [2, 1, 3]), lambda x: np.tile(x, (2, 1, 3))),
        (lambda tf, x: tf.Mean(x, tf.Range(1, tf.Rank(x), 1)), lambda x: x.mean((1, 2))),
        (lambda tf, x: tf.Reshape(x, tf.Pack(tf.Prod(tf.Shape(x), [0]))), np.ravel),
        (lambda tf, x: tf.GatherV2(x, [3, 0], 1), lambda x: x[:, [3, 0]]),
        (lambda tf, x: tf.OneHot(tf.ArgMax(x, 2), 5, 1.0, 0.0), lambda x: np.eye(5, dtype="f")[x.argmax(2)]),
        (lambda tf, x: tf.BatchMatMulV2(x, x, adj_x=True), lambda x: x.swapaxes(1, 2) @ x),
        (lambda tf, x: tf.Mul(x, tf.Range(1.0, 3.1, 0.5)), lambda x: x * np.float32([1, 1.5, 2, 2.5, 3])),
        (lambda tf, x: tf.Selu(x), lambda x: functional.selu(torch.tensor(x)).numpy()),
        (lambda tf, x: tf.FloorDiv(tf.Cast(tf.Mul(x, 9.0), DstT=INT32), 4), lambda x: (x * 9).astype("i4") // 4),
        (
            lambda tf, x: tf.Select([True, False, True], x, tf.ZerosLike(x)),
            lambda x: x * np.float32([[[1]], [[0]], [[1]]]),
        ),
    ],
)
def test_single_ops(tf, build, oracle):
    build(tf, tf.input(-1, 4, 5))
    assert_close(tf.result(normal(3, 4, 5)), oracle(normal(3, 4, 5)))


def test_a_short_list_of_elements_repeats_its_last(tf):
    tensor = make_tensor_proto(0.0, shape=[4])
    tensor.float_val[:] = [1, 2]
    tf.Add(tf.input(4), tf.Const(value=tensor))
    assert tf.result([0, 0, 0, 0]).tolist() == [1, 2, 2, 2]


def test_outputs_leave_out_training_and_node_order_is_free(tf):
    halves = tf.Split(0, tf.input(4), num_split=2, name="halves")
    tf.SoftmaxCrossEntropyWithLogits(halves, tf.input(2, name="labels"))
    tf.proto.node.reverse()
    assert tf.result([1, 2, 3, 4], outputs=["halves:1"]).tolist() == [3, 4]
    for outputs, message in [(None, "SoftmaxCrossEntropy"), (["halve"], "halves"), (["halves:2"], "no output 2")]:
        with pytest.raises(fw.Error, match=message):
            tf.load(outputs=outputs)


def test_an_input_of_unknown_rank_needs_a_shape(tf):
    tf.Relu(tf.Placeholder(name="x", dtype=FLOAT))
    with pytest.raises(fw.Error, match="shapes="):
        tf.load()
    assert tf.result([[-1, 2]], shapes={"x": (None, 2)}).tolist() == [[0, 2]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda tf: tf.QuantizedRelu(tf.QuantizeV2(tf.input(2), 0.0, 1.0)), "float graph.*fusewright quantize"),
        (lambda tf: tf.Relu(tf.VariableV2()), "freeze"),
        (lambda tf: tf.Relu("nowhere"), "'nowhere'"),
        (lambda tf: tf.Relu(tf.Neg("again", name="again")), "depends on itself"),
        (lambda tf: tf.Conv2D(tf.input(1, 2, 2, 1), name="lonely"), "'lonely'"),
        (lambda tf: tf.MatMul(tf.input(1, 2), normal(3, 3), name="dense"), "'dense'"),
        (lambda tf: None, "no nodes"),
    ],
)
def test_bad_graphs_are_refused(tf, build, message):
    build(tf)
    with pytest.raises(fw.Error, match=message):
        tf.load()


@pytest.mark.parametrize(("name", "content"), [("model.pb", b"\x0a\x7fcut"), ("model.pbtxt", b"node { name: ")])
def test_damaged_files_are_refused(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fw.Error, match="damaged"):
        fw.load(tmp_path / name)


def test_a_range_of_float32_counts_in_float32(tf):
    tf.Add(tf.input(1), tf.Range(0.0, 0.3, 0.1))
    assert_close(tf.result([0]), np.float32([0, 0.1, 0.2]))


def test_squeeze_without_axes_never_keeps_an_axis_of_one(tf):
    tf.Squeeze(tf.input(-1, 1, 1, 5))
    assert tf.result(normal(2, 1, 1, 5)).shape == (2, 5)
    assert tf.result(normal(1, 1, 1, 5), shapes={"x": (1, 1, 1, 5)}).shape == (5,)
    with pytest.raises(fw.Error, match="pass it in shapes="):
        tf.result(normal(1, 1, 1, 5))
    model = fw.compile(tf.folder / "model.pb")
    for batch in (1, 3, 1):
        assert_close(model(normal(batch, 1, 1, 5)), normal(batch, 1, 1, 5).squeeze())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda tf, x: tf.Cast(x, DstT=FLOAT, Truncate=True), "Truncate"),
        (lambda tf, x: tf.Relu(x, invented=3), "invented"),
        (lambda tf, x: tf.BatchMatMulV3(x, x, Tout=INT32), "Tout"),
        (lambda tf, x: tf.BiasAdd(x, [1.0, 2.0], data_format="NCHW_VECT_C"), "NCHW_VECT_C"),
        (lambda tf, x: tf.EnsureShape(x, shape=[3, -1]), "must equal"),
    ],
)
def test_an_attribute_is_honoured_or_refused(tf, build, message):
    build(tf, tf.input(2, 2))
    with pytest.raises(fw.Error, match=message):
        tf.load()


def test_attributes_that_change_nothing_are_accepted(tf):
    tf.Cast(tf.MatMul(tf.input(2, 2), "x", T=FLOAT, grad_a=True, _class="loc"), DstT=FLOAT, Truncate=False)
    assert tf.result([[3, 0], [0, 3]]).tolist() == [[9, 0], [0, 9]]
