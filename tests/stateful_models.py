"""Small ONNX models with state, and the oracle for sessions: ONNX Runtime with the state fed back by hand."""

import numpy as np
import onnxruntime
from onnx_text import parse
from support import normal

HEADS, SHARED, WIDTH = 6, 2, 16


def accumulator(**initial):
    """Its sizes have no names, like silero's."""
    return parse(
        """(float[?, 3] x, float[2, ?, 3] state) => (float[?, 3] y, float[2, ?, 3] stateN) {
            stateN = Add(state, x)
            y = ReduceSum<keepdims = 0>(stateN, first) }""",
        first=[0],
        **initial,
    )


CACHED = f"float[batch, {SHARED}, past, {WIDTH}]"
PORTS = f"""(float[batch, count, {HEADS * WIDTH}] q, float[batch, count, {SHARED * WIDTH}] k,
    float[batch, count, {SHARED * WIDTH}] v, {CACHED} past_key, {CACHED} past_value%s)
    => (y, present_key, present_value)"""
SPELLINGS = {
    "Concat": """
        q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
        qt = Transpose<perm = [0, 2, 1, 3]>(q4)  kt = Transpose<perm = [0, 2, 1, 3]>(k4)
        vt = Transpose<perm = [0, 2, 1, 3]>(v4)
        present_key = Concat<axis = 2>(past_key, kt)  present_value = Concat<axis = 2>(past_value, vt)
        y = Attention(qt, present_key, present_value)""",
    "Attention": f"""y, present_key, present_value = Attention<is_causal = 1, q_num_heads = {HEADS},
        kv_num_heads = {SHARED}>(q, k, v, , past_key, past_value)""",
    "MultiHeadAttention": f"""y, present_key, present_value = com.microsoft.MultiHeadAttention<unidirectional = 1,
        num_heads = {SHARED}>(v, k, v, , , , past_key, past_value)""",
    "GroupQueryAttention": f"""
        sums = ReduceSum<keepdims = 0>(mask, second)  ends = Sub(sums, one)  last = Cast<to = 6>(ends)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = {HEADS},
            kv_num_heads = {SHARED}>(q, k, v, past_key, past_value, last, total)""",
}


def decoder(spelling):
    ports = PORTS % (", int64[batch, total] mask" * (spelling == "GroupQueryAttention"))
    constants = {"split": [0, 0, -1, WIDTH], "second": [1], "one": 1}
    return parse(f"{ports} {{ {SPELLINGS[spelling]} }}", 23, domains=["com.microsoft"], **constants)


def tokens(count, seed, batch=1, total=None):
    sizes = {"q": HEADS, "k": SHARED, "v": SHARED}
    feed = {name: normal(batch, count, heads * WIDTH, seed=seed + ord(name)) for name, heads in sizes.items()}
    return feed if total is None else {**feed, "mask": np.ones((batch, total), np.int64)}


def empty_cache(batch=1):
    return dict.fromkeys(["past_key", "past_value"], np.zeros((batch, SHARED, 0, WIDTH), np.float32))


def merged_decoder():
    """As Optimum merges Whisper's two decoders: later calls give an empty dummy for the cross-attention's cache."""
    return parse(
        """(float[batch, 2, count, 4] x, float[batch, 2, frames, 4] audio,
            float[batch, 2, past, 4] "past_key_values.0.decoder.key",
            float[batch, 2, frames_out, 4] "past_key_values.0.encoder.key", bool[1] use_cache_branch)
            => (y, "present.0.decoder.key", "present.0.encoder.key") {
            y, "present.0.decoder.key", "present.0.encoder.key" = If(use_cache_branch) <
                then_branch = later () => (y1, own1, dummy) {
                    own1 = Concat<axis = 2>("past_key_values.0.decoder.key", x)
                    h1 = Attention(x, own1, own1)
                    y1 = Attention(h1, "past_key_values.0.encoder.key", "past_key_values.0.encoder.key")
                    dummy = Constant<value = float[0, 2, 1, 4] {}>() },
                else_branch = first () => (y2, own2, cross) {
                    own2 = Identity(x)  cross = Tanh(audio)
                    h2 = Attention(x, own2, own2)
                    y2 = Attention(h2, cross, cross) }> }""",
        23,
    )


class FedBack:
    def __init__(self, model, pairs, state):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
        self.session, self.pairs, self.state = onnxruntime.InferenceSession(source, options), pairs, dict(state)

    def run(self, feed):
        names = [port.name for port in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, {**feed, **self.state}), strict=True))
        self.state |= {name: outputs[output] for name, output in self.pairs.items() if outputs[output].size}
        return {name: array for name, array in outputs.items() if name not in self.pairs.values()}
