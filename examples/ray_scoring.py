"""Scores a dataset with Ray Data. The model is compiled once, and each worker gets the machine code.

python examples/ray_scoring.py [ROWS]
"""

import os
import site
import sys
import tempfile
from pathlib import Path

import numpy as np

import fusewright as fw
from fusewright import ops

# A cluster of this machine alone, which listens on loopback and reports nothing.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray  # noqa: E402 (it reads those settings as it is imported)

FEATURES = 16


def classifier(hidden: np.ndarray, last: np.ndarray) -> fw.Graph:
    """Stands for your own model, which `fw.compile` would take by its path."""
    features = ops.input("features", ["batch", FEATURES])
    return fw.Graph([features], {"score": ops.sigmoid(ops.relu(features @ hidden) @ last)})


class Scorer:
    def __init__(self, model: fw.Model) -> None:
        self.model = model

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"row": batch["row"], **self.model.run({"features": batch["features"]})}


def add_features(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {"row": batch["id"], "features": np.sin(np.outer(batch["id"], np.arange(FEATURES))).astype(np.float32)}


def start_local_ray(home: str) -> None:
    """Even with statistics off, Ray asks cloud metadata services where it runs, unless its home has this file."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home, USERPROFILE=home)
    ray.init(address="local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")


def main(rows: int = 10_000) -> None:
    random = np.random.default_rng(0)
    hidden, last = random.standard_normal((FEATURES, 32), np.float32), random.standard_normal(32, np.float32) / 16
    # Ray gives each worker one core, so each model gets one thread.
    model = fw.compile(classifier(hidden, last), threads=1)

    with tempfile.TemporaryDirectory() as home:
        start_local_ray(home)
        dataset, workers = ray.data.range(rows).map_batches(add_features), ray.data.ActorPoolStrategy(size=1)
        scored = dataset.map_batches(Scorer, fn_constructor_args=(model,), batch_size=256, compute=workers)
        scores = np.array([item["score"] for item in sorted(scored.take_all(), key=lambda item: item["row"])])
        ray.shutdown()

    features = add_features({"id": np.arange(rows)})["features"]
    difference = np.abs(scores - 1 / (1 + np.exp(-np.maximum(features @ hidden, 0) @ last))).max()
    print(f"scored {len(scores)} rows; the largest difference from NumPy is {difference:.1e}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
