"""Train a small CNN on scikit-learn's digits. The whole step, update included, is one compiled graph.

python examples/train_digits.py           # train, and report the accuracy on held-out digits
python examples/train_digits.py --time    # time the step beside PyTorch eager
"""

import argparse
import statistics
import time

import numpy as np
from sklearn.datasets import load_digits

import fusewright as fw
from fusewright import ops

BATCH, RATE, MOMENTUM = 32, 0.05, 0.9
LAYERS = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "dense": (10, 128)}


def first_weights(rng):
    weights = {}
    for name, shape in LAYERS.items():
        weights[name] = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype(np.float32)
        weights[f"{name}_bias"] = np.zeros(shape[0], np.float32)
    return weights


def network(images, weights):
    x = images
    for name in ("first", "second"):
        x = ops.relu(ops.conv(x, weights[name], weights[f"{name}_bias"], low=1, high=1))
        x = ops.max_pool(x, window=2, strides=2)
    return ops.reshape(x, shape=(-1, 128)) @ ops.move_axis(weights["dense"], 0, 1) + weights["dense_bias"]


def training_step(arrays):
    """A graph from images, labels, weights and velocities to the loss and the next weights and velocities."""
    images, labels = ops.input("images", [BATCH, 1, 8, 8]), ops.input("labels", [BATCH], np.int64)
    weights = {name: ops.input(name, array.shape) for name, array in arrays.items()}
    scores = ops.log_softmax(network(images, weights))
    loss = -ops.reduce_sum(ops.where(ops.equal(ops.unsqueeze(labels, 1), ops.iota(size=10)), scores, 0)) / BATCH
    graph = fw.grad(fw.Graph([images, labels, *weights.values()], {"loss": loss}), wrt=weights)

    velocities = {name: ops.input(f"{name}_velocity", array.shape) for name, array in arrays.items()}
    moved = {name: velocities[name] * MOMENTUM + graph.outputs[f"{name}_grad"] for name in weights}
    updated = [weights[name] - moved[name] * RATE for name in weights]
    return fw.Graph([*graph.inputs, *velocities.values()], [loss, *updated, *moved.values()])


def digits(rng):
    """Shuffled images and labels: 1,440 to train on, and 357 to test on."""
    data = load_digits()
    order = rng.permutation(len(data.target))
    images, labels = (data.images[order, None] / 16).astype(np.float32), data.target[order].astype(np.int64)
    return (images[:1440], labels[:1440]), (images[1440:], labels[1440:])


def train(epochs=8, **options):
    """The accuracy on the held-out digits. `options` go to `fw.compile`."""
    rng = np.random.default_rng(0)
    (images, labels), (test_images, test_labels) = digits(rng)
    weights = first_weights(rng)
    step = fw.compile(training_step(weights), **options)
    state = [*weights.values(), *map(np.zeros_like, weights.values())]
    for epoch in range(1, epochs + 1):
        losses = []
        for rows in rng.permutation(len(labels)).reshape(-1, BATCH):
            loss, *state = step(images[rows], labels[rows], *state)
            losses.append(loss)
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")

    x = ops.input("images", ["batch", 1, 8, 8])
    trained = {name: ops.constant(array, name=name) for name, array in zip(weights, state, strict=False)}
    classify = fw.compile(fw.Graph([x], ops.argmax(network(x, trained), axis=1)), **options)
    return np.mean(classify(test_images) == test_labels)


def pytorch_step(arrays, images, labels):
    """The same step in PyTorch, as a function that returns the loss."""
    import torch
    from torch.nn import functional

    weights = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    optimiser = torch.optim.SGD(weights.values(), RATE, MOMENTUM)
    images, labels = torch.tensor(images), torch.tensor(labels)

    def step():
        x = images
        for name in ("first", "second"):
            x = torch.max_pool2d(torch.conv2d(x, weights[name], weights[f"{name}_bias"], padding=1).relu(), 2)
        loss = functional.cross_entropy(
            functional.linear(x.flatten(1), weights["dense"], weights["dense_bias"]), labels
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def fusewright_step(arrays, images, labels, **options):
    model = fw.compile(training_step(arrays), **options)
    state = [*arrays.values(), *map(np.zeros_like, arrays.values())]

    def step():
        loss, *state[:] = model(images, labels, *state)
        return loss.item()

    return step


def time_steps(threads, **options):
    """Print the median time of a step on each side. They take turns, so that both meet the same load."""
    import torch

    torch.set_num_threads(threads)
    rng = np.random.default_rng(0)
    (images, labels), _ = digits(rng)
    problem = first_weights(rng), images[:BATCH], labels[:BATCH]
    steps = {"Fusewright": fusewright_step(*problem, threads=threads, **options), "PyTorch": pytorch_step(*problem)}
    seconds = {name: [] for name in steps}
    for _ in range(5):
        for name, step in steps.items():
            time.sleep(0.1)  # The other side's threads spin for a while after their work.
            for _ in range(100):
                start = time.perf_counter()
                step()
                seconds[name].append(time.perf_counter() - start)
    ours, theirs = map(statistics.median, seconds.values())
    print(f"{threads} threads: Fusewright {ours * 1e3:.3f} ms, PyTorch {theirs * 1e3:.3f} ms, {theirs / ours:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--time", action="store_true", help="time the step beside PyTorch eager")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--target", default="cpu")
    arguments = parser.parse_args()
    if arguments.time:
        time_steps(arguments.threads, target=arguments.target)
    else:
        print(f"accuracy: {train(threads=arguments.threads, target=arguments.target):.1%}")
