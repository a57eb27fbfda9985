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
