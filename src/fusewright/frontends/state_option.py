"""The `state=` option, and the names by which exporters mark state."""

from __future__ import annotations

import re
from collections.abc import Mapping

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.ir.state import StateOption, can_feed, state_pairs, with_state

STATE_WORD = re.compile("states?|cache[sd]?|kv|past|hidden|cell|[hc]x?|mem(s|ory)?|buffer|carry|history|processed")
"""A name must have one of these, or `audio_in` and `audio_out` would be a pair."""
MARKER = re.compile("(in|out)(put)?|prev(ious)?|old|init(ial)?|new|next|updated|final|n|r")
"""The words that tell the two ends of a pair apart."""


def apply_state_option(graph: Graph, state: StateOption) -> Graph:
    """Adds pairs to those that the graph has. False, or an empty dict, makes all state ordinary inputs and outputs."""
    if state is None:
        return graph
    if isinstance(state, str) and state == "auto":
        return with_state(graph, _pairs_by_name(graph))
    if state is not False and not isinstance(state, Mapping):
        raise Error(f'state= must be "auto", or a dict from each input to the output that feeds it, not {state!r}')
    return with_state(graph, {**state_pairs(graph), **state} if state else {})


def _words(name: str) -> list[str]:
    name = re.sub(r"(?i)^(past|present)(_key_values?(?=\W|$)|s\b)?", "past", name)
    name = re.sub(r"(?i)(?<![a-z])(h|c|states?)n(?![a-z])", r"\1_n", name)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)
    return ["past" if word == "present" else word for word in map(str.lower, words)]


def _stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if not MARKER.fullmatch(word))


def _candidates(name: str, outputs: Mapping[tuple[str, ...], list[str]]) -> list[str]:
    stem = _stem(name)
    # `hidden_states` are a transformer's activations.
    if not any(map(STATE_WORD.fullmatch, stem)) or (stem[-2:] == ("hidden", "states") and "past" not in stem):
        return []
    # PyTorch's recurrent layers take h0 and give hn.
    numbered_by_time = [output for output in outputs.get(stem[:-1], []) if stem[-1] == "0" and "n" in _words(output)]
    return outputs.get(stem, numbered_by_time)


def _pairs_by_name(graph: Graph) -> dict[str, str]:
    pairs, by_stem = state_pairs(graph), dict[tuple[str, ...], list[str]]()
    for output in graph.outputs:
        if output not in pairs.values():
            by_stem.setdefault(_stem(output), []).append(output)
    found = {
        value.name: [
            name for name in _candidates(value.name, by_stem) if can_feed(graph.outputs[name].type, value.type)
        ]
        for value in graph.inputs
        if value.name not in pairs
    }
    advice = "name the pairs with state={input: output}"
    for name, outputs in found.items():
        if len(outputs) > 1:
            raise Error(f'state="auto" cannot tell which of {outputs} feeds {name!r}; {advice}')
        if len(rivals := [other for other in found if outputs and found[other] == outputs]) > 1:
            raise Error(f'state="auto" cannot tell which of {rivals} is fed by {outputs[0]!r}; {advice}')
    pairs |= {name: outputs[0] for name, outputs in found.items() if outputs}
    if not pairs:
        fitting = {
            value.name: [name for name, output in graph.outputs.items() if can_feed(output.type, value.type)]
            for value in graph.inputs
        }
        listed = "; ".join(f"{name!r} could be fed by {outputs}" for name, outputs in fitting.items() if outputs)
        raise Error(
            f'state="auto" finds no pair among the inputs {list(fitting)} and the outputs {list(graph.outputs)}. '
            + (f"By their types, {listed}; {advice}" if listed else "No output has the type of an input")
        )
    return pairs
