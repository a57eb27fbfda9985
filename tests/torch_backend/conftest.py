import pytest
import torch

import fusewright as fw
from fusewright import api


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The models that the backend has compiled, but for the checksum of weights."""
    torch.manual_seed(0)
    torch.compiler.reset()
    models = []

    def compile(graph, **options):
        model = fw.compile(graph, **options)
        models.extend([model] * ("words" not in model.inputs))
        return model

    monkeypatch.setattr(api, "compile", compile)
    return models
