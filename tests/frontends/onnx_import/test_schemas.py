"""No attribute or input of any op goes unheeded.

The reader refuses an attribute that a converter has not asked for. The walk over the schemas checks the rest: that each
converter does ask for every attribute, and makes use of every input.
"""

import ast
import inspect
import re
import textwrap
from functools import cache

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from single_node import single_node
from support import assert_close, normal, run

import fusewright as fw
from fusewright.frontends.onnx_import.registry import convert_as, converters

SCHEMAS = [
    schema
    for schema in (*onnx.defs.get_all_schemas_with_history(), *get_all_operator_schema())
    if (schema.domain, schema.name) in converters()
]
BEFORE_OPSET_6 = {("Tile", 1)}


@cache
def syntax_of(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def strings_reached_from(function):
    """The strings in a converter and in the functions that it hands its node to, and their f-strings as patterns."""
    strings, patterns, pending = set(), set(), [inspect.unwrap(function)]
    for current in pending:
        names = {**current.__globals__, **inspect.getclosurevars(current).nonlocals}
        items = [item for statement in syntax_of(current).body for item in ast.walk(statement)]
        own = {item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)}
        called = [names.get(item.id) for item in items if isinstance(item, ast.Name)]
        if any(item is convert_as for item in called):
            standard = own | ({"AveragePool", "LeakyRelu"} if "QLinear" in own else set())
            called += [converters()["", name].convert for name in standard if ("", name) in converters()]
        called += [member for item in called if inspect.isclass(item) for member in vars(item).values()]
        strings |= own
        patterns |= {pattern_of(item) for item in items if isinstance(item, ast.JoinedStr) and len(item.values) > 1}
        for item in map(inspect.unwrap, filter(inspect.isfunction, called)):
            if "node" in inspect.signature(item).parameters and item not in pending:
                pending.append(item)
    return strings, patterns


def pattern_of(f_string):
    return "".join(re.escape(part.value) if isinstance(part, ast.Constant) else "(.+)" for part in f_string.values)


def is_spelled(name, strings, patterns):
    """Whether the name is one of the strings, or an f-string makes it from them."""
    matches = filter(None, (re.fullmatch(pattern, name) for pattern in patterns))
    return name in strings or any(all(is_spelled(part, strings, patterns) for part in m.groups()) for m in matches)


def test_every_attribute_is_honoured_refused_or_declared_irrelevant():
    assert len(SCHEMAS) > 1000
    reached = cache(strings_reached_from)
    missing = {
        f"{schema.domain}.{schema.name}: {name}"
        for schema in SCHEMAS
        for name in set(schema.attributes) - {"consumed_inputs"}
        if not is_spelled(name, *reached(converters()[schema.domain, schema.name].convert))
    }
    assert not missing, ", ".join(sorted(missing))


def test_every_input_is_taken_and_used():
    problems = set()
    for schema in SCHEMAS:
        converter, runs = converters()[schema.domain, schema.name]
        definition = syntax_of(inspect.unwrap(converter))
        parameters, rest = definition.args.args[1:], definition.args.vararg
        if (
            not rest
            and len(parameters) < len(schema.inputs)
            and (schema.name, schema.since_version) not in BEFORE_OPSET_6
        ):
            problems.add(f"{schema.name} does not take {schema.inputs[len(parameters)].name}")
        used = {item.id for statement in definition.body for item in ast.walk(statement) if isinstance(item, ast.Name)}
        if runs == "native":  # A host node gets all the inputs anyway.
            problems |= {
                f"{schema.name} ignores {item.arg}" for item in (*parameters, rest) if item and item.arg not in used
            }
    assert not problems


@pytest.mark.parametrize(
    ("op_type", "count", "options", "message"),
    [
        ("com.microsoft:Gelu", 1, {"new_option": 1}, "the attribute 'new_option' is not supported"),
        ("com.microsoft:QuickGelu", 2, {}, "input number 2 is not supported"),
        ("com.microsoft:QuickGelu", 1, {"alpha": "two"}, "'alpha' must be FLOAT, not STRING"),
        ("com.microsoft:QuickGelu", 1, {"outputs": 2}, "no output number 2"),
        ("com.microsoft:Attention", 2, {"num_heads": 1, "do_rotary": 1}, "do_rotary is not supported"),
    ],
)
def test_what_a_converter_does_not_know_is_refused(op_type, count, options, message):
    with pytest.raises(fw.Error, match=message):
        fw.load(single_node(op_type, *[normal(3, 3, 3)] * count, **options)[0])


def test_a_new_attribute_of_the_standard_is_accepted_only_at_its_default(monkeypatch):
    monkeypatch.setitem(
        converters(), ("", "Elu"), converters()["", "Elu"]._replace(convert=lambda node, x: fw.ops.elu(x))
    )
    x = normal(5)
    assert_close(run(*single_node("Elu", x, alpha=1.0), "interpreter")[0], np.where(x < 0, np.expm1(x), x))
    with pytest.raises(fw.Error, match="Elu .*the attribute 'alpha' is not supported"):
        fw.load(single_node("Elu", x, alpha=2.0)[0])


def test_attributes_that_contradict_the_inputs_are_refused():
    codes = np.ones((1, 1, 3, 3), np.uint8)
    with pytest.raises(fw.Error, match="ConvInteger"):
        fw.load(single_node("ConvInteger", codes, codes, kernel_shape=[2, 2])[0])
    with pytest.raises(fw.Error, match="output_dtype is int8, but the zero point is uint8"):
        fw.load(single_node("QuantizeLinear", normal(3), np.float32(1), np.uint8(0), opset=21, output_dtype=3)[0])


@pytest.mark.parametrize(("options", "alpha"), [({}, 1.0), ({"alpha": 2.0}, 2.0)])
def test_a_converter_may_read_an_attribute_without_naming_its_type(options, alpha, monkeypatch):
    def swish(node, x):
        return x * fw.ops.sigmoid(x * node.attribute("alpha", 1.0))

    monkeypatch.setitem(converters(), ("", "Elu"), converters()["", "Elu"]._replace(convert=swish))
    x = normal(5)
    assert_close(run(*single_node("Elu", x, **options), "interpreter")[0], x / (1 + np.exp(-alpha * x)))
