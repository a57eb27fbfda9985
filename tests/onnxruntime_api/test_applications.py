"""Published packages, unchanged, under `fusewright exec` and under ONNX Runtime.

Each test skips if its package is absent. Run as a script, this compares the time spent in model calls.
"""

import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial, partialmethod
from pathlib import Path

import numpy as np
import pytest

NO_MODEL = 77
NO_TELEMETRY = dict.fromkeys(["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "YOLO_OFFLINE"], "1")
NO_TELEMETRY["YOLO_AUTOINSTALL"] = "0"


def _vowels(rate, seconds, batch):
    moments = np.arange(rate * seconds) / rate
    phase = 2 * np.pi * np.cumsum(130 + 30 * np.sin(5 * moments)) / rate
    formant = 600 + 250 * np.sin(17 * moments)
    vowels = sum(np.sin(k * phase) / (1 + ((130 * k - formant) / 150) ** 2) for k in range(1, 25))
    noise = np.random.default_rng(0).standard_normal((batch, len(moments)))
    return (0.2 * vowels * (np.sin(2.5 * moments) > 0) + 0.002 * noise).astype(np.float32)


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)
    for rate, seconds, batch in [(16000, 6, 1), (8000, 4, 1), (16000, 2, 3)]:
        audio = torch.from_numpy(_vowels(rate, seconds, batch))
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


def _downloaded(repository, *patterns):
    """Tests use no network, so they take only what the script has fetched before."""
    from huggingface_hub import snapshot_download

    offline = "PYTEST_CURRENT_TEST" in os.environ
    try:
        return snapshot_download(repository, allow_patterns=["*.json", *patterns], local_files_only=offline)
    except FileNotFoundError:
        sys.exit(NO_MODEL)


def _photographs():
    from sklearn.datasets import load_sample_images

    return [np.ascontiguousarray(image[..., ::-1]) for image in load_sample_images().images] * 5


def _embeddings(embed):
    words = __doc__.split()
    texts = [" ".join(words[start : start + 3 + start % 29]) for start in range(32)]
    for batch in ([[text] for text in texts] + [texts[:8], texts]) * 2:
        vectors = np.array(list(embed(batch)))
        yield (vectors @ vectors[0]).argsort().tolist()[-3:], vectors


def fastembed():
    from fastembed import TextEmbedding

    source = Path(_downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        for file in [*source.glob("*.json"), source / "onnx" / "model.onnx"]:
            shutil.copy(file, folder)
        yield from _embeddings(
            TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=folder).embed
        )


def optimum():
    from sentence_transformers import SentenceTransformer

    folder = _downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for bound in (False, True):
        options = {"file_name": "onnx/model.onnx", "use_io_binding": bound}
        model = SentenceTransformer(folder, backend="onnx", model_kwargs=options, local_files_only=True)
        yield from _embeddings(partial(model.encode, normalize_embeddings=True))


def onnx_asr():
    """WHISPER_ONNX_FOLDER is the result of `optimum-cli export onnx -m openai/whisper-tiny FOLDER`."""
    from onnx_asr import load_model

    model = load_model("whisper", os.environ.get("WHISPER_ONNX_FOLDER") or sys.exit(NO_MODEL))
    for rate, seconds in [(16000, 2), (22050, 3), (16000, 1)]:
        yield model.recognize(_vowels(rate, seconds, 1)[0], sample_rate=rate, language="en"), 0


def _face_models(folder):
    """Seeded stand-ins with the interfaces of SCRFD and ArcFace. SCRFD's files call both of their open sizes "?"."""
    import torch
    from torch import nn

    def stage(channels, filters):
        return nn.Sequential(nn.Conv2d(channels, filters, 3, 2, 1), nn.ReLU(), nn.Conv2d(filters, filters, 3, 1, 1))

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList(map(stage, (3, 16, 32, 56, 56), (16, 32, 56, 56, 56)))
            self.heads = nn.ModuleList(nn.Conv2d(56, 2 * width, 3, 1, 1) for width in (1, 4, 10))

        def forward(self, x):
            levels = [x := layer(x) for layer in self.stages][2:]
            found = [h(x).permute(0, 2, 3, 1).reshape(-1, h.out_channels // 2) for h in self.heads for x in levels]
            return [x.sigmoid() for x in found[:3]] + [x.abs() * 4 + 2 for x in found[3:6]] + found[6:]

    torch.manual_seed(0)
    encoder = nn.Sequential(*map(stage, (3, 64, 128, 256), (64, 128, 256, 512)), nn.Flatten(), nn.Linear(25088, 512))
    for name, module, axes in [("detect", Detector(), {2: "?", 3: "?"}), ("embed", encoder, {0: "None"})]:
        for weight in module.parameters():
            weight.dim() > 1 and nn.init.xavier_normal_(weight, 1.2)
        x = torch.zeros(1, 3, *[112 if module is encoder else 640] * 2)
        torch.onnx.export(
            module, (x,), f"{folder}/{name}.onnx", input_names=["x"], dynamic_axes={"x": axes}, dynamo=False
        )


def insightface():
    from insightface.app import FaceAnalysis

    with tempfile.TemporaryDirectory() as root:
        os.makedirs(folder := f"{root}/models/seeded")
        _face_models(folder)
        analysis = FaceAnalysis("seeded", root, providers=["CPUExecutionProvider"])
        analysis.prepare(-1, det_thresh=0.6, det_size=(640, 480))
        for image in _photographs():
            faces = analysis.get(image, max_num=3)
            yield len(faces), np.array([[*face.bbox / 1000, face.det_score] for face in faces])
            # Not the faces' own embeddings: aligning a face rounds its pixels, which magnifies the last bit.
            embedding = analysis.models["recognition"].get_feat(image[:112, :112])
            yield "embedding", embedding / np.linalg.norm(embedding)


def ultralytics():
    """NudeNet's detector is a YOLOv8n as Ultralytics exports it."""
    from ultralytics import YOLO

    model = YOLO(Path(importlib.util.find_spec("nudenet").origin).with_name("320n.onnx"), task="detect")
    for image in _photographs():
        boxes = model(image, imgsz=320, conf=1e-4, max_det=5, verbose=False)[0].boxes
        yield boxes.cls.tolist(), np.column_stack([boxes.xyxyn, boxes.conf])


def nudenet():
    from nudenet import NudeDetector

    detector = NudeDetector()
    for images in ([image] for image in _photographs()):
        yield [[[item["class"], item["box"]] for item in found] for found in detector.detect_batch(images)], 0
    x = np.random.default_rng(0).random((2, 3, 320, 320), np.float32)
    yield "scores", detector.onnx_session.run(None, {detector.input_name: x})[0][:, 4:]


APPLICATIONS = {
    application.__name__: application
    for application in (
        silero_vad,
        magika,
        rapidocr_onnxruntime,
        fastembed,
        optimum,
        onnx_asr,
        insightface,
        ultralytics,
        nudenet,
    )
}


def outcome(name, engine):
    """The application's results, and the seconds in model calls, from a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "fusewright.cli", "exec"] if engine == "fusewright" else []
        command = [sys.executable, *launcher, __file__, "--serve", name, engine, path := Path(folder, "results")]
        done = subprocess.run(
            command, env=os.environ | NO_TELEMETRY | {"YOLO_CONFIG_DIR": folder}, stdout=subprocess.DEVNULL
        )
        if done.returncode == NO_MODEL:
            pytest.skip(f"the model for {name} has not been fetched")
        done.check_returncode()
        return pickle.loads(path.read_bytes())


def compare(name):
    """The seconds of each model call, under Fusewright and under ONNX Runtime."""
    (ours, our_times), (theirs, their_times) = (outcome(name, engine) for engine in ("fusewright", "onnxruntime"))
    assert any(findings for findings, _ in theirs)
    for (findings, scores), (expected_findings, expected_scores) in zip(ours, theirs, strict=True):
        assert findings == expected_findings
        # On repetitive files, ONNX Runtime's own magika scores are 2e-4 from those computed in float64.
        np.testing.assert_allclose(scores, expected_scores, atol=5e-4 if name == "magika" else 1e-4)
    return our_times, their_times


@pytest.mark.parametrize("name", APPLICATIONS)
def test_the_results_are_the_same(name):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    compare(name)


def _serve(name, engine, path):
    warnings.simplefilter("ignore")
    from onnxruntime import InferenceSession

    assert InferenceSession.__module__.startswith(engine)
    seconds = []

    def timed(run, *arguments, **named):
        start, results = time.perf_counter(), run(*arguments, **named)
        seconds.append(time.perf_counter() - start)
        return results

    for method in ("run", "run_with_iobinding"):
        setattr(InferenceSession, method, partialmethod(partial(timed, getattr(InferenceSession, method))))
    Path(path).write_bytes(pickle.dumps((list(APPLICATIONS[name]()), seconds)))


if __name__ == "__main__" and sys.argv[1:2] == ["--serve"]:
    _serve(*sys.argv[2:])
elif __name__ == "__main__":
    for name in sys.argv[1:] or APPLICATIONS:
        ours, theirs = compare(name)
        print(f"{name}: {len(ours)} calls in {sum(ours) * 1e3:.0f} ms; ONNX Runtime takes {sum(theirs) * 1e3:.0f} ms")
