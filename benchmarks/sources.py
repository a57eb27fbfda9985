"""The places that models come from. Each function here writes one ONNX file."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def unpack_from_package(path, package, member):
    """A model that its makers ship inside a wheel. The wheel is fetched, not installed."""
    with tempfile.TemporaryDirectory() as downloads:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "--dest", downloads, package], check=True)
        (wheel,) = Path(downloads).iterdir()
        path.write_bytes(zipfile.Path(wheel, member).read_bytes())


def download(path, repository, file):
    import huggingface_hub

    shutil.copyfile(huggingface_hub.hf_hub_download(repository, file), path)


def export(path, network, feed, *, pick=None, dynamo=True, **keywords):
    """A PyTorch module, called on the feed and `keywords`. `pick` is the key of the one result to keep."""
    import torch

    class Call(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *tensors):
            result = self.network(*tensors, **keywords)
            return result if pick is None else result[pick]

    tensors = tuple(map(torch.tensor, feed.values()))
    settings = {"input_names": list(feed), "opset_version": 18, "external_data": False, "verbose": False}
    with torch.no_grad():
        torch.onnx.export(Call().eval(), tensors, path, dynamo=dynamo, **settings)
