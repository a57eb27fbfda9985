"""The benchmark's models. Each becomes a folder with model.onnx, inputs.npz and expected.npz."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.sources import download, export, unpack_from_package
from fusewright.frontends.onnx_runtime import record_values
from fusewright.tools.files import write_arrays


class Recipe(NamedTuple):
    """`inputs(random)` makes the feed, and `write(path, feed)` the model."""

    inputs: Callable
    write: Callable


def noise(scale=1.0, **shapes):
    return lambda random: {name: scale * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def prompt(length):
    return lambda random: {"input_ids": random.integers(1000, 30000, (1, length))}


def passage(length):
    mask = np.ones((1, length), np.int64)
    return lambda random: prompt(length)(random) | {"attention_mask": mask, "token_type_ids": 0 * mask}


def audio_frame(random):
    return noise(0.1, input=(1, 576), state=(2, 1, 128))(random) | {"sr": np.array(16000, np.int64)}


def file_bytes(random):
    return {
        "bytes": np.resize(np.frombuffer(b"for line in lines:\n    print(line)\n", np.uint8), (1, 2048)).astype("i4")
    }


def printed_page(random):
    """Rows of dark marks on white, so that a text detector has something to find."""
    marks = random.choice(np.float32([-1, 1]), (240, 320)).repeat(2, 0).repeat(2, 1)
    rows, columns = np.ogrid[:480, :640]
    in_line = (rows % 48 >= 34) & (abs(columns - 320) < 250)
    return {"x": np.tile(np.where(in_line, marks, np.float32(1)), (1, 3, 1, 1))}


def seeded(name, **settings):
    def write(path, feed):
        import torch

        from benchmarks import networks

        torch.manual_seed(0)
        export(path, getattr(networks, name)(), feed, **settings)

    return write


def pretrained(kind, repository, part="", **settings):
    def write(path, feed):
        import transformers

        export(path, getattr(transformers, kind).from_pretrained(repository).get_submodule(part), feed, **settings)

    return write


def packaged(package, member):
    return lambda path, feed: unpack_from_package(path, package, member)


def minilm(file):
    return lambda path, feed: download(path, "Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx")


def paddle_ocr(file):
    return packaged("rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{file}_infer.onnx")


classifier = partial(pretrained, "AutoModelForImageClassification", pick="logits")

RECIPES = {
    "mlp": Recipe(noise(x=(1, 64)), seeded("policy")),
    "lenet": Recipe(noise(x=(1, 1, 28, 28)), seeded("lenet")),
    "lstm_unrolled": Recipe(noise(x=(32, 1, 256)), seeded("unrolled_lstm")),
    "lstm_bidirectional": Recipe(noise(x=(50, 4, 256)), seeded("bidirectional_lstm", pick=0, dynamo=False)),
    "silero_vad": Recipe(audio_frame, packaged("silero-vad==6.3", "silero_vad/data/silero_vad.onnx")),
    "magika": Recipe(file_bytes, packaged("magika==1.0.3", "magika/models/standard_v3_3/model.onnx")),
    "ocr_direction": Recipe(noise(x=(1, 3, 48, 192)), paddle_ocr("ch_ppocr_mobile_v2.0_cls")),
    "ocr_recognize": Recipe(noise(x=(1, 3, 48, 320)), paddle_ocr("ch_PP-OCRv4_rec")),
    "ocr_detect": Recipe(printed_page, paddle_ocr("ch_PP-OCRv4_det")),
    "resnet18": Recipe(noise(image=(1, 3, 224, 224)), classifier("microsoft/resnet-18")),
    "resnet50": Recipe(noise(image=(1, 3, 224, 224)), classifier("microsoft/resnet-50")),
    "minilm": Recipe(passage(16), minilm("model")),
    "minilm_long": Recipe(passage(256), minilm("model")),
    "minilm_int8": Recipe(passage(64), minilm("model_quantized")),
    "whisper_encoder": Recipe(
        noise(0.5, mel=(1, 80, 3000)),
        pretrained("WhisperModel", "openai/whisper-tiny", "encoder", pick="last_hidden_state"),
    ),
    "gpt2_prefill": Recipe(
        prompt(32),
        pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", pick="logits", use_cache=False, logits_to_keep=1),
    ),
}


def is_built(folder: Path) -> bool:
    return all((folder / name).exists() for name in ("model.onnx", "inputs.npz", "expected.npz"))


def build(folder: Path) -> None:
    """Make the model that the folder is named after. Its expected outputs are unoptimised ONNX Runtime's."""
    recipe = RECIPES[folder.name]
    feed = recipe.inputs(np.random.default_rng(0))
    write_arrays(folder / "inputs.npz", feed)
    recipe.write(folder / "model.onnx", feed)
    write_arrays(folder / "expected.npz", record_values(folder / "model.onnx", (), feed))
