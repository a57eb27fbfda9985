"""Measures quantisation without samples on real text, beside ONNX Runtime's quantisers.

    python benchmarks/quantisation_text.py encoder MODEL.onnx TOKENIZER.json   # the cosine of each embedding with float
    python benchmarks/quantisation_text.py decoder MODEL.onnx TOKENIZER.json   # the rise in perplexity

The text is Python's language reference, from the standard library. A decoder must be as Optimum exports it.
"""

import logging
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from scipy.special import log_softmax
from tokenizers import Tokenizer

import fusewright as fw

SENTENCES, PASSAGES, PASSAGE_TOKENS = 200, 8, 256


def sentences():
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;-]{40,300}\.", text)))


def ours(graph):
    model = fw.compile(graph)
    return lambda feed: next(iter(model.run(feed).values()))


def theirs(quantise, path):
    with tempfile.TemporaryDirectory() as folder:
        quantise(path, result := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(result)
    return lambda feed: session.run(None, feed)[0]


def four_bits(path, result):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(path), bits=4, block_size=32, accuracy_level=4)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result))


def encoder(path, tokenizer):
    def embeddings(run):
        for sentence in sentences()[:SENTENCES]:
            ids = np.array([tokenizer.encode(sentence).ids])
            mean = run({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0].mean(0)
            yield mean / np.linalg.norm(mean)

    graph = fw.load(path)
    expected = list(embeddings(ours(graph)))
    for name, run in {"8 bits": ours(fw.quantize(graph)), "ONNX Runtime": theirs(quantize_dynamic, path)}.items():
        print(f"{name}: least cosine {min(map(np.dot, expected, embeddings(run))):.5f}", flush=True)


def decoder(path, tokenizer):
    graph = fw.load(path)
    tokens = tokenizer.encode(" ".join(sentences())).ids[: PASSAGES * PASSAGE_TOKENS]
    caches = [value for value in graph.inputs if value.name.startswith("past")]
    fixed = {value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32) for value in caches}
    fixed["position_ids"] = np.arange(PASSAGE_TOKENS)[None]

    def perplexity(run):
        scores = [
            log_softmax(run({"input_ids": ids, "attention_mask": ids * 0 + 1, **fixed})[0], -1)[
                np.arange(PASSAGE_TOKENS - 1), ids[0, 1:]
            ]
            for ids in np.reshape(tokens, (PASSAGES, 1, PASSAGE_TOKENS))
        ]
        return np.exp(-np.mean(scores))

    print(f"float: perplexity {(expected := perplexity(ours(graph))):.3f}", flush=True)
    for bits in 8, 4:
        print(f"{bits} bits: {perplexity(ours(fw.quantize(graph, bits=bits))) / expected - 1:+.2%}", flush=True)
    print(f"ONNX Runtime, 4 bits: {perplexity(theirs(four_bits, path)) / expected - 1:+.2%}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    kind, path, vocabulary = sys.argv[1:]
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.no_padding()
    {"encoder": encoder, "decoder": decoder}[kind](path, tokenizer)
