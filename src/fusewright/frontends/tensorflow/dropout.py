"""Finding dropout that is spelled out with random numbers. It is found by its structure, never by its name.

TensorFlow has written it as `x / keep * floor(keep + random)`, as `x * scale * cast(random >= rate)` and as
`select(random >= rate, x * scale, 0)`.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.frontends.tensorflow.graph_file import Port, SourceNode

ADDS, DIVIDES = ("Add", "AddV2"), ("RealDiv", "Div")


class DropoutFinder:
    def __init__(self, nodes: Mapping[str, SourceNode]) -> None:
        self.nodes = nodes

    def undropped(self, node: SourceNode) -> Port | None:
        """The input of the dropout that ends in this node, if one does."""
        if node.kind in ("Select", "SelectV2") and len(node.inputs) == 3 and self._number(node.inputs[2]) == 0:
            return self._unscaled(node.inputs[1], self._rate(node.inputs[0]), is_rate=True)
        for scaled, mask in self._either_way((node.name, 0), "Mul"):
            for total in self._operands(mask, "Floor"):
                for keep, noise in self._either_way(total, *ADDS):
                    if self._is_noise(noise):
                        return self._unscaled(scaled, keep, is_rate=False)
            for test in self._operands(mask, "Cast"):
                if rate := self._rate(test):
                    return self._unscaled(scaled, rate, is_rate=True)
        return None

    def _operands(self, at: Port, *kinds: str) -> list[Port]:
        node = self.nodes.get(at[0])
        return node.inputs if node and node.kind in kinds else []

    def _pair(self, at: Port, *kinds: str) -> list[tuple[Port, Port]]:
        operands = self._operands(at, *kinds)
        return [(operands[0], operands[1])] if len(operands) == 2 else []

    def _either_way(self, at: Port, *kinds: str) -> list[tuple[Port, Port]]:
        return [pair for first, second in self._pair(at, *kinds) for pair in ((first, second), (second, first))]

    def _number(self, at: Port) -> float | None:
        """The value of a scalar constant, or of the difference between two."""
        for first, second in self._pair(at, "Sub"):
            left, right = self._constant(first), self._constant(second)
            return None if left is None or right is None else left - right
        return self._constant(at)

    def _constant(self, at: Port) -> float | None:
        node = self.nodes.get(at[0])
        array = node.option("value") if node and node.kind == "Const" else None
        return float(array.item()) if array is not None and array.size == 1 else None

    def _is_noise(self, at: Port) -> bool:
        """Uniform numbers from 0 to 1, bare or as `random * (1 - 0) + 0`."""
        for operation, neutral in ((ADDS, 0), (("Mul",), 1)):
            at = next((x for x, other in self._either_way(at, *operation) if self._number(other) == neutral), at)
        return bool(self._operands(at, "RandomUniform"))

    def _rate(self, test: Port) -> Port | None:
        return next((rate for noise, rate in self._pair(test, "GreaterEqual") if self._is_noise(noise)), None)

    def _is_keep(self, at: Port, chance: Port, is_rate: bool) -> bool:
        if is_rate and any(self._number(one) == 1 and rate == chance for one, rate in self._pair(at, "Sub")):
            return True
        return (at == chance and not is_rate) or self._near_keep(self._number(at), chance, is_rate)

    def _near_keep(self, number: float | None, chance: Port, is_rate: bool) -> bool:
        stated = self._number(chance)
        return number is not None and stated is not None and abs((1 - stated if is_rate else stated) - number) < 1e-6

    def _unscaled(self, scaled: Port, chance: Port | None, is_rate: bool) -> Port | None:
        """`x`, if `scaled` is `x` over the chance of being kept."""
        if chance is None:
            return None
        for x, divisor in self._pair(scaled, *DIVIDES):
            if self._is_keep(divisor, chance, is_rate):
                return x
        for x, factor in self._either_way(scaled, "Mul"):
            number = self._number(factor)
            if (number and self._near_keep(1 / number, chance, is_rate)) or any(
                self._number(one) == 1 and self._is_keep(keep, chance, is_rate)
                for one, keep in self._pair(factor, *DIVIDES)
            ):
                return x
        return None
