"""Chat with SmolLM2. The session keeps the KV cache, so each call reads only the tokens that are new.

    pip install tokenizers onnxruntime-genai torch transformers
    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o smollm -p fp32 -e cpu
    python examples/chat.py smollm

A folder from `optimum-cli export onnx` works too.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fusewright as fw

LONGEST_REPLY = 256

folder = Path(sys.argv[1])
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
session = fw.compile(folder / "model.onnx", state="auto").session()
history = []


def next_token(tokens):
    """Gives the model these tokens, and returns the likeliest to follow."""
    positions = np.arange(len(history), len(history) + len(tokens))
    history.extend(tokens)
    feed = {
        "input_ids": [tokens],
        "attention_mask": np.ones((1, len(history)), np.int64),
        "position_ids": positions[None],
    }
    return int(session.run({name: feed[name] for name in session.inputs})["logits"][0, -1].argmax())


prompt = "<|im_start|>system\nYou are a helpful assistant."
print("> ", end="", flush=True)
for line in sys.stdin:
    prompt += f"<|im_end|>\n<|im_start|>user\n{line.strip()}<|im_end|>\n<|im_start|>assistant\n"
    token, text, prompt = next_token(tokenizer.encode(prompt).ids), DecodeStream(skip_special_tokens=True), ""
    for _ in range(LONGEST_REPLY):
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
        token = next_token([token])
    print("\n> ", end="", flush=True)
