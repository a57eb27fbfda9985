"""Static quantisation: int8 weights with a scale for each channel, and int8 activations with scales from samples."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping

from fusewright.ir import Array, Graph, Node, Value
from fusewright.transforms.quantize.calibration import Range, Statistics, gather_statistics, least_error_ranges
from fusewright.transforms.quantize.equalisation import equalise
from fusewright.transforms.quantize.errors import Errors, is_comparable, judged_values
from fusewright.transforms.quantize.exclusion import EXCLUDED, is_excluded
from fusewright.transforms.quantize.insertion import insert_quantisation
from fusewright.transforms.quantize.parameters import Parameters, choose_parameters
from fusewright.transforms.quantize.plan import Plan
from fusewright.transforms.quantize.products import Product, find_products, is_activation
from fusewright.transforms.quantize.report import Layer, Report, constant_bytes
from fusewright.transforms.quantize.samples import Observer, Samples, observer
from fusewright.transforms.quantize.simulation import FEWEST_SAMPLES, Simulation

RANKING_SAMPLES, SEARCH_SAMPLES = 4, 64
"""The most samples on which each layer is tried alone, and on which each set of layers is."""
FEWEST_USES = 32
"""Rounding an input costs about as much as int8 saves on so many multiplications by it."""
WEIGHT_COST = 8
"""Reading a weight takes about as long as so many multiplications."""


def quantize_statically(
    graph: Graph, samples: Samples, excluded: set[str], max_error: float | None
) -> tuple[Graph, Report]:
    """All in integers if that is accurate enough. Otherwise only the products are, less the most sensitive ones."""
    products = [product for node, product in find_products(graph).items() if not is_excluded(node, excluded)]
    statistics = _statistics(graph, observer(graph, (product.x for product in products)), samples, products)
    attempt = _Attempt(equalise(graph, products, statistics, add_nodes=False)[0], samples, excluded)
    plan, drifts = attempt.plan, attempt.drifts(attempt.plan)
    error_before = attempt.errors(plan, attempt.ranges, drifts).worst
    if max_error is not None and attempt.errors(plan, attempt.unseen_ranges, drifts).with_margin > max_error:
        del attempt
        equalised, added = equalise(graph, filter(_gains, products), statistics, add_nodes=True)
        attempt = _Attempt(equalised, samples, excluded, added)
        plan = attempt.within(max_error)
        drifts = attempt.drifts(plan)
    result, layers, error_after = attempt.finish(plan, choose_parameters(plan, attempt.ranges, drifts))
    return result, Report(
        layers, constant_bytes(graph), constant_bytes(result), error_before, error_after, len(samples)
    )


def _statistics(graph: Graph, observe: Observer, samples: Samples, products: Collection[Product]) -> Statistics:
    axes = {(product.x, product.channel_axis) for product in products if product.channel_axis is not None}
    return gather_statistics(observe, samples, axes)


def _gains(product: Product) -> bool:
    """Whether int8 is faster for a product between float layers. It is not for a depthwise one."""
    return product.channel_axis is None or product.by_channel(product.weights)[0, 0].size >= FEWEST_USES


class _Attempt:
    """A graph, calibrated for one plan. With the nodes that equalisation `added`, only products work on integers."""

    def __init__(self, graph: Graph, samples: Samples, excluded: set[str], added: set[Node] | None = None) -> None:
        self.graph, self.samples, self.added, products = graph, samples, added, find_products(graph)
        self.in_float = {node: EXCLUDED for node in graph.nodes if is_excluded(node, excluded)}
        if added is not None:
            slow = (node for node, product in products.items() if not _gains(product))
            self.in_float = dict.fromkeys(slow, "between float layers it is no faster in int8") | self.in_float
        values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
        self.observe = observer(graph, [*filter(is_activation, values), *judged_values(graph)])
        self.statistics = _statistics(graph, self.observe, samples, products.values())
        self.plan = self._plan({})
        self.simulation = Simulation(self.plan, samples)
        full = {value: self.statistics.ranges[value] for value in self.plan.range_sources.values()}
        # Clipping rare values helps most models, but some depend on exactly those. The outputs decide.
        choices = full, least_error_ranges(self.observe, samples, full)
        self.ranges = min(choices, key=lambda ranges: self.errors(self.plan, ranges, {}).worst)
        inner = self.statistics.inner_ranges if len(samples) >= FEWEST_SAMPLES else full
        self.unseen_ranges = {
            value: (max(low, inner[value][0]), min(high, inner[value][1])) for value, (low, high) in self.ranges.items()
        }
        """Each sample saturates in these as it would if it had not been among the samples."""

    def _plan(self, in_float: Mapping[Node, str]) -> Plan:
        return Plan(self.graph, self.statistics, {**self.in_float, **in_float}, only_products=self.added is not None)

    def errors(self, plan: Plan, ranges: Mapping[Value, Range], drifts: Mapping[Node, Array]) -> Errors:
        return self.simulation.errors(choose_parameters(plan, ranges, drifts), [plan.integer], SEARCH_SAMPLES)[0]

    def drifts(self, plan: Plan) -> dict[Node, Array]:
        """What to take off the biases, if that makes the outputs better."""
        drifts = self.simulation.drifts(choose_parameters(plan, self.ranges, {}), plan.integer)
        return min(({}, drifts), key=lambda trial: self.errors(plan, self.ranges, trial).worst) if drifts else {}

    def within(self, max_error: float) -> Plan:
        """The plan that leaves the fewest products in float, taking first those with the most error for their cost."""
        parameters, nodes = choose_parameters(self.plan, self.unseen_ranges, {}), list(self.plan.products)
        alone = self.simulation.errors(parameters, [[node] for node in nodes], RANKING_SAMPLES)
        own = {node: errors.worst for node, errors in zip(nodes, alone, strict=True)}
        nodes.sort(key=lambda node: own[node] ** 2 / self._cost(self.plan.products[node]), reverse=True)

        def is_enough(count: int) -> bool:
            return self.simulation.errors(parameters, [set(nodes[count:])], SEARCH_SAMPLES)[0].with_margin <= max_error

        count = 0 if is_enough(0) else bisect.bisect_left(range(len(nodes)), True, key=is_enough)
        return self._plan({node: f"alone in int8 it changes the outputs by {own[node]:.2%}" for node in nodes[:count]})

    def _cost(self, product: Product) -> float:
        positions = self.statistics.sizes[product.node.output] / product.weights.shape[product.output_axis]
        return product.weights.size * (positions + WEIGHT_COST)

    def finish(self, plan: Plan, parameters: Parameters) -> tuple[Graph, list[Layer], float]:
        """The quantised graph, its layers, and the error of its outputs as the CPU target computes them."""
        graph, counterparts = insert_quantisation(plan, parameters)
        groups = [group for group in plan.layers() if group[0] not in (self.added or ())]
        judged, errors = judged_values(self.graph), Errors()
        compared = [
            value for value in (*judged, *(group[-1].output for group in groups)) if is_comparable(graph, value)
        ]
        observe = observer(graph, map(counterparts.__getitem__, compared))
        for feed in self.samples.read("Comparing layers", SEARCH_SAMPLES):
            expected, results = self.observe(feed), observe(feed)
            errors.add(
                {value: (expected[value], results[counterparts[value]]) for value in compared if value in expected}
            )
        integer = [group for group in groups if group[0] in plan.integer]
        alone = self.simulation.errors(parameters, integer, RANKING_SAMPLES)
        own = {group[0]: found.worst**2 for group, found in zip(integer, alone, strict=True)}
        layers = [
            Layer.of(
                node,
                "int8" if node in own else None,
                plan.reasons.get(node, ""),
                errors.of([node, *rest][-1].output),
                own.get(node, 0) / (sum(own.values()) or 1),
            )
            for node, *rest in groups
        ]
        return graph, layers, max(map(errors.of, judged), default=0)
