"""Times the steps of a decoder in a session, beside ONNX Runtime with its cache fed back.

python -m benchmarks.decoding FOLDER/model.onnx ...

It takes files from Optimum's exporter, Whisper's merged decoder among them, and from ONNX Runtime GenAI's builder.
Both engines choose the likeliest token at each step, and they must choose the same.
"""

import statistics
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import onnxruntime
import typer

import fusewright as fw
from fusewright.machine import available_cores

STEPS = 32
WHISPER_PROMPT = [50258, 50259, 50359, 50363]


class FedBack:
    """ONNX Runtime, with a session's `run`."""

    def __init__(self, engine, model):
        self.engine, self.pairs, self.state = engine, model.metadata["state"], dict(model.session().state)
        self.names, self.calls = [port.name for port in engine.get_outputs()], 0
        self.is_merged = any(port.name == "use_cache_branch" for port in engine.get_inputs())

    def run(self, feed):
        flag = {"use_cache_branch": np.array([self.calls > 0])} if self.is_merged else {}
        outputs = dict(zip(self.names, self.engine.run(None, feed | self.state | flag), strict=True))
        self.state |= {name: outputs[output] for name, output in self.pairs.items() if outputs[output].size}
        self.calls += 1
        return outputs


def generate(session, model, prompt):
    """The tokens, the time of the prompt, and the median time of a step."""
    tokens, times, new, others = list(prompt), [], prompt, {}
    if audio := model.inputs.get("encoder_hidden_states"):
        others["encoder_hidden_states"] = np.random.default_rng(0).standard_normal(
            (1, 1500, audio.shape[2]), np.float32
        )
    for _ in range(1 + STEPS):
        feed = others | {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens) - len(new), len(tokens))[None],
        }
        start = time.perf_counter()
        logits = session.run({name: feed[name] for name in model.inputs})["logits"]
        times.append(time.perf_counter() - start)
        tokens += (new := [int(logits[0, -1].argmax())])
    return tokens, times[0], statistics.median(times[1:])


def main(
    paths: list[Path],
    lengths: Annotated[list[int], typer.Option("--prompt", help="The length of a prompt.")] = (256, 2048),
    threads: int = available_cores(),
    rounds: int = 2,
):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for path in paths:
        model, engine = fw.compile(path, state="auto", threads=threads), onnxruntime.InferenceSession(path, options)
        prompts = [np.random.default_rng(0).integers(1000, 30000, length).tolist() for length in lengths]
        for prompt in [WHISPER_PROMPT] if "encoder_hidden_states" in model.inputs else prompts:
            ours, theirs = [], []
            for _ in range(rounds):
                for results, session in (ours, model.session()), (theirs, FedBack(engine, model)):
                    time.sleep(0.1)  # The other engine's threads stop spinning.
                    results.append(generate(session, model, prompt))
            print(f"{path}, prompt of {len(prompt)}: {'the same' if ours[0][0] == theirs[0][0] else 'OTHER'} tokens")
            for place, job in enumerate(["prompt", "step"], 1):
                own, peer = (1e3 * min(result[place] for result in results) for results in (ours, theirs))
                print(f"  {job}: {own:.2f} ms, ONNX Runtime {peer:.2f} ms, {peer / own:.2f}x", flush=True)


if __name__ == "__main__":
    typer.run(main)
