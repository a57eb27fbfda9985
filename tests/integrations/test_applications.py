"""Published packages, unchanged, under `install()` and under ONNX Runtime. Each test skips if its package is absent.

Run as a script, this compares the time that the two spend in model calls.
"""

import importlib.util
import json
import pickle
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, random = load_silero_vad(onnx=True), np.random.default_rng(0)
    for rate, seconds, batch in [(16000, 6, 1), (8000, 4, 1), (16000, 2, 3)]:
        moments = np.arange(rate * seconds) / rate
        phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(5 * moments)) / rate
        formant = 600 + 250 * np.sin(17 * moments)
        vowels = sum(np.sin(k * phase) / (1 + ((130 * k - formant) / 150) ** 2) for k in range(1, 25))
        sound = 0.2 * vowels * (np.sin(2.5 * moments) > 0) + 0.002 * random.standard_normal((batch, len(moments)))
        audio = torch.tensor(sound, dtype=torch.float32)
        yield get_speech_timestamps(audio[0], model, sampling_rate=rate), model.audio_forward(audio, rate).numpy()


def magika():
    from magika import Magika

    files = sorted(Path(json.__file__).parent.parent.glob("[a-d]*.py")) + [Path(sys.executable).resolve()]
    identifier = Magika()
    results = [result for count in (1, 3, len(files)) for result in identifier.identify_paths(files[-count:])]
    results += [identifier.identify_bytes(json.dumps(list(range(count))).encode()) for count in (20, 300, 5000)]
    yield [str(result.output.label) for result in results], np.array([result.score for result in results])


def rapidocr_onnxruntime():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    lines = ["Invoice 20417", "The quick brown fox", "Total: 318.50", "jumps over the lazy dog", "Thank you"]
    for width, height, count in [(480, 160, 2), (640, 480, 5), (420, 560, 4)]:
        image = Image.new("RGB", (width, height), "white")
        for row, line in enumerate(lines[:count]):
            ImageDraw.Draw(image).text((20, 20 + 70 * row), line, "black", ImageFont.load_default(30))
        _, texts, scores = zip(*reader(np.array(image))[0], strict=True)
        yield list(texts), np.array(scores)


APPLICATIONS = {application.__name__: application for application in (silero_vad, magika, rapidocr_onnxruntime)}


def outcome(name, engine):
    """The application's results, and the seconds in model calls, from a process of its own."""
    return pickle.loads(subprocess.check_output([sys.executable, __file__, name, engine]))


@pytest.mark.parametrize("name", APPLICATIONS)
def test_the_results_are_the_same(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    ours, theirs = (outcome(name, engine)[0] for engine in ("fusewright", "onnxruntime"))
    assert any(findings for findings, _ in theirs)
    for (findings, scores), (expected_findings, expected_scores) in zip(ours, theirs, strict=True):
        assert findings == expected_findings
        # On repetitive files, ONNX Runtime's own magika scores are 2e-4 from those computed in float64.
        np.testing.assert_allclose(scores, expected_scores, atol=5e-4 if name == "magika" else 1e-4)


def _serve(name, engine):
    warnings.simplefilter("ignore")
    if engine == "fusewright":
        import fusewright.onnxruntime

        fusewright.onnxruntime.install()
    from onnxruntime import InferenceSession

    assert InferenceSession.__module__.startswith(engine)
    run, seconds = InferenceSession.run, []

    def timed(*arguments):
        start, results = time.perf_counter(), run(*arguments)
        seconds.append(time.perf_counter() - start)
        return results

    InferenceSession.run = timed
    pickle.dump((list(APPLICATIONS[name]()), seconds), sys.stdout.buffer)


if __name__ == "__main__" and len(sys.argv) == 3:
    _serve(*sys.argv[1:])
elif __name__ == "__main__":
    for name in sys.argv[1:] or APPLICATIONS:
        ours, theirs = (outcome(name, engine)[1] for engine in ("fusewright", "onnxruntime"))
        print(f"{name}: {len(ours)} calls in {sum(ours) * 1e3:.0f} ms; ONNX Runtime takes {sum(theirs) * 1e3:.0f} ms")
