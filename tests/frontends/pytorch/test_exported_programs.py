import pytest
import torch
from support import assert_close
from torch import nn

import fusewright as fw

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def test_an_exported_program_loads():
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(392, 5)).eval()
    program = torch.export.export(module, (torch.randn(2, 3, 9, 9),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    model, x = fw.compile(fw.load(program), strict=True), torch.randn(5, 3, 9, 9)
    assert_close(model(x.numpy()), module(x).detach().numpy())


def test_a_batch_norm_in_training_is_refused():
    with pytest.raises(fw.Error, match=r"call eval\(\)"):
        fw.load(torch.export.export(nn.BatchNorm1d(4), (torch.randn(5, 4),)))
