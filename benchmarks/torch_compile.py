"""Times the torch.compile backend beside eager PyTorch and Inductor, on models with seeded weights.

python -m benchmarks.torch_compile [MODEL ...] [--engines fusewright inductor]
"""

import argparse
import statistics
import time

import torch
import transformers

ENGINES = {
    "fusewright": {"backend": "fusewright"},
    "freeze": {"backend": "fusewright", "options": {"freeze": True}},
    "dynamic": {"backend": "fusewright", "dynamic": True},
    "inductor": {},
}


def resnet18():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic", "num_labels": 1000}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)), torch.randn(1, 3, 224, 224)


def minilm(tokens):
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return transformers.BertModel(transformers.BertConfig(**sizes)), torch.randint(1000, 30000, (1, tokens))


MODELS = {"resnet18": resnet18, "minilm_128": lambda: minilm(128), "minilm_16": lambda: minilm(16)}


def medians(calls, rounds=5, repeats=8):
    """Milliseconds for each call. The engines take turns, with a pause in which idle threads stop spinning."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.02)
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) * 1e3 for name, samples in times.items()}


@torch.inference_mode()
def measure(name, engines):
    torch.manual_seed(0)
    torch.compiler.reset()
    module, x = MODELS[name]()
    module.eval()
    runners = {"eager": module} | {engine: torch.compile(module, **ENGINES[engine]) for engine in engines}
    expected, first = module(x)[0], {}
    for engine, runner in runners.items():
        start = time.perf_counter()
        torch.testing.assert_close(runner(x)[0], expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())
        first[engine] = time.perf_counter() - start
    times = medians({engine: lambda runner=runner: runner(x) for engine, runner in runners.items()})
    for engine, taken in times.items():
        print(
            f"{name:12} {engine:12} {taken:7.2f} ms {times['eager'] / taken:5.2f}x   first call {first[engine]:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments = parser.parse_args()
    for model in arguments.models:
        measure(model, arguments.engines)
