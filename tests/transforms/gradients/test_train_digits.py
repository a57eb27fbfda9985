"""The training example."""

import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[3] / "examples" / "train_digits.py")


def test_it_learns_the_digits(example):
    assert example["train"]() > 0.95


def test_its_steps_match_pytorch(example, target):
    rng = np.random.default_rng(1)
    (images, labels), _ = example["digits"](rng)
    problem = example["first_weights"](rng), images[:32], labels[:32]
    ours, theirs = example["fusewright_step"](*problem, target=target), example["pytorch_step"](*problem)
    np.testing.assert_allclose([ours() for _ in range(5)], [theirs() for _ in range(5)], rtol=1e-4)
