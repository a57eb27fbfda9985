import numpy as np
import pytest
from single_node import single_node
from support import assert_close, run, run_onnxruntime

TEXTS = np.array(["The", "", "Café ÉCOLE", "straße", "the  end", "ΟΔΟΣ"], object)


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize(
    ("texts", "options"),
    [
        (TEXTS, {"case_change_action": "LOWER"}),
        (TEXTS[None], {"case_change_action": "UPPER", "stopwords": ["THE"]}),
        (TEXTS, {"stopwords": ["the", "straße"], "is_case_sensitive": 1}),
        (TEXTS[:1], {"stopwords": ["the"]}),
    ],
)
def test_normalised_strings_are_onnx_runtimes(texts, options, locale):
    model, feed = single_node("StringNormalizer", texts, locale=locale, **options)
    assert_close(run(model, feed, "interpreter")[0], run_onnxruntime(model, feed)[0])


@pytest.mark.parametrize("kind", ["strings", "int64s"])
@pytest.mark.parametrize("shape", [(3, 30), (9,), (2, 1), (2, 0)])
@pytest.mark.parametrize(
    ("mode", "lengths", "skips"), [("TF", (1, 1), 2), ("TFIDF", (1, 3), 0), ("IDF", (2, 3), 1), ("TF", (3, 3), 40)]
)
def test_ngram_counts_are_onnx_runtimes(kind, shape, mode, lengths, skips):
    random, token = np.random.default_rng(0), str if kind == "strings" else int
    ngrams = [
        random.permutation(list(np.ndindex(*[4] * length)))[:count] for length, count in [(1, 3), (2, 9), (3, 30)]
    ]
    options = {
        f"pool_{kind}": [token(item) for group in ngrams for item in group.flat],
        "ngram_counts": [0, 3, 21],
        "ngram_indexes": random.permutation(42).tolist(),
        "weights": random.random(42).tolist(),
        "min_gram_length": lengths[0],
        "max_gram_length": lengths[1],
    }
    tokens = random.integers(0, 5, shape)
    tokens = tokens.astype(str).astype(object) if kind == "strings" else tokens
    model, feed = single_node("TfIdfVectorizer", tokens, mode=mode, max_skip_count=skips, **options)
    assert_close(run(model, feed, "interpreter")[0], run_onnxruntime(model, feed)[0])
