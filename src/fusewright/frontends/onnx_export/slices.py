"""Spellings of `slice`."""

from __future__ import annotations

from fusewright import ops
from fusewright.frontends.onnx_export.writer import Spelled, Writer, spells
from fusewright.ir import Dimension, Node
from fusewright.ir.dimensions import Call, as_atom, at_most, minimum

PAST_THE_END, BEFORE_THE_START = 2**63 - 1, -(2**63)
Span = tuple[Dimension, Dimension, Dimension]


def _spans(node: Node) -> list[Span]:
    return list(zip(*(node.attributes[name] for name in ("starts", "sizes", "steps")), strict=True))


def sliced_axes(node: Node) -> list[int]:
    return [axis for axis, span in enumerate(_spans(node)) if span != (0, node.inputs[0].shape[axis], 1)]


def split_containing(writer: Writer, node: Node) -> tuple[int, tuple[Dimension, ...], int] | None:
    """If the slice and its siblings cover an axis: that axis, the lengths of the parts, and this one's place."""
    source = node.inputs[0]
    if (split_containing, source) not in writer.notes:
        parts = writer.notes.setdefault((split_containing, source), {})
        following: dict[int, dict[Dimension, Dimension]] = {}
        for reader in writer.readers(source):
            if reader.op is ops.slice and len(axes := sliced_axes(reader)) == 1:
                start, size, step = _spans(reader)[axes[0]]
                if step == 1 and isinstance(size, int) and size:
                    following.setdefault(axes[0], {})[start] = size
        for axis, lengths in following.items():
            starts: list[Dimension] = [0]
            while starts[-1] in lengths:
                starts.append(starts[-1] + lengths[starts[-1]])
            if starts.pop() == source.shape[axis]:
                split = tuple(lengths[start] for start in starts)
                parts |= {(axis, (start, split[place], 1)): (axis, split, place) for place, start in enumerate(starts)}
    axes = sliced_axes(node)
    return writer.notes[split_containing, source].get((axes[0], _spans(node)[axes[0]])) if len(axes) == 1 else None


@spells(ops.slice)
def _(writer: Writer, node: Node) -> Spelled:
    if not (found := split_containing(writer, node)):
        return None
    axis, split, place = found
    key = ("Split", node.inputs[0], axis)
    if key not in writer.notes:
        writer.notes[key] = writer.emit_several("Split", len(split), node.inputs[0], axis=axis, split=split)
    return writer.notes[key][place]


@spells(ops.slice)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), axes, spans = node.inputs, sliced_axes(node), _spans(node)
    if not axes:
        return x
    starts, ends = zip(*(_bounds(x.shape[axis], *spans[axis]) for axis in axes), strict=True)
    steps = [spans[axis][2] for axis in axes]
    return writer.emit("Slice", x, starts=starts, ends=ends, axes=axes, steps=None if {*steps} == {1} else steps)


def _bounds(length: Dimension, start: Dimension, size: Dimension, step: Dimension) -> tuple[Dimension, Dimension]:
    """ONNX's start and end. It clamps them and counts negative ones from the end, which often makes them constant."""
    if size == 0:
        return 0, 0
    end = start + size * step
    if not at_most(1, step):
        if (start, size, step) == (length - 1, length, -1):
            return -1, BEFORE_THE_START
        # An end before the first element exists only as a count from the last. An empty slice may start anywhere.
        occupied = minimum(size, 1)
        backwards = minimum(step, 0) - minimum(step + 1, 0)
        return start * occupied, (end + backwards * length) * occupied
    if not at_most(0, start):
        occupied = minimum(size, 1)
        if not isinstance(start - length, int) or occupied != 1:
            return start * occupied, end * occupied
    atom = as_atom(end)
    if at_most(length, end):
        end = PAST_THE_END
    elif isinstance(end, int):
        pass
    elif isinstance(end - length, int):
        end -= length
    elif isinstance(atom, Call) and atom.function == "minimum" and length in atom.arguments:
        end = sum(atom.arguments) - length
    relative = not isinstance(start, int) and isinstance(start - length, int) and at_most(1, size)
    return start - length if relative else start, end


@spells(ops.slice)
def _(writer: Writer, node: Node) -> Spelled:
    """Before opset 10, Slice has no steps and only fixed bounds."""
    (x,), spans = node.inputs, _spans(node)
    for axis in sliced_axes(node):
        start, size, step = spans[axis]
        x = ops.gather(x, ops.iota(size=size) * step + start, axis=axis)
    return x if writer.opset < 10 else None
