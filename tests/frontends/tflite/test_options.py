"""Every option of the schema is honoured or refused, and so is every input of an operator."""

import dis
import inspect

import pytest
from tflite_models import Builder, schema

import fusewright as fw
from fusewright.frontends import tensorflow, tflite
from fusewright.frontends.tensorflow_common import SHARED
from fusewright.frontends.tflite.conversion import CONVERTERS, WITHOUT_EFFECT, is_supported


def names(enumeration):
    return [name for name in vars(enumeration) if not name.startswith("_") and name != "NONE"]


def snake_case(name):
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)


FIELDS = [
    (table.removesuffix("Options"), field, default)
    for union in (schema.BuiltinOptions, schema.BuiltinOptions2)
    for table in names(union)
    if table.endswith("Options") and not table.startswith("Stablehlo")
    for field, default in vars(getattr(schema, f"{table}T")()).items()
]
UNSUPPORTED = {
    *("HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_LOOKUP", "HASHTABLE_SIZE", "SKIP_GRAM"),
    *("CALL", "CONCAT_EMBEDDINGS", "EMBEDDING_LOOKUP_SPARSE", "LSH_PROJECTION"),
    *("CUSTOM", "DELEGATE", "PLACEHOLDER_FOR_GREATER_OP_CODES"),
}
"""Hash tables and strings, operators that the converter does not write, and markers."""


def test_every_builtin_has_a_converter():
    missing = {kind for kind in names(schema.BuiltinOperator) if not is_supported(kind)}
    assert {kind for kind in missing if not kind.startswith("STABLEHLO_")} == UNSUPPORTED


def test_an_option_that_the_converter_does_not_read_is_refused(tmp_path):
    """NEG reads none, so it shows that each field of LiteRT's schema reaches the check, also the newest."""
    assert len(FIELDS) > 150
    for table, field, default in FIELDS:
        if snake_case(field) in WITHOUT_EFFECT or field.endswith("SubgraphIndex"):
            continue
        zeros = {name: item and 0 for name, item in vars(getattr(schema, f"{table}OptionsT")()).items()}
        given = 1 if default is not None else "text" if field in ("container", "sharedName", "name") else [1]
        b = Builder("float32")
        b.add("NEG", [b.input(2)], b.tensor([2]), table, **zeros | {field: given})
        with pytest.raises(fw.Error, match="option|activation|subgraphs may nest"):
            graph = fw.load(b.save(tmp_path))
            # Any operator can fuse a rectifier.
            if field == "fusedActivationFunction" and graph.nodes[-1].op is fw.ops.relu:
                raise fw.Error("the activation is honoured")


def test_the_options_without_effect_are_in_the_schema():
    assert {snake_case(field) for _, field, _ in FIELDS} >= WITHOUT_EFFECT


def test_a_custom_option_that_is_not_read_is_refused(tmp_path):
    b = Builder("float32")
    b.add("TransformLandmarks", [b.input(1, 2, 2), b.input(1, 4, 4)], b.tensor([1, 2, 2]), scale=2.0)
    with pytest.raises(fw.Error, match="the option scale = 2.0"):
        fw.load(b.save(tmp_path))


def test_every_converter_uses_all_its_inputs():
    for kind, converter in (*CONVERTERS.items(), *tensorflow.conversion.CONVERTERS.items(), *SHARED.items()):
        function = getattr(converter, "func", converter)
        used = {item.argval for item in dis.get_instructions(function) if item.opname.startswith("LOAD_")}
        used = {name for item in used for name in (item if isinstance(item, tuple) else [item])}
        inputs = list(inspect.signature(converter).parameters)[1:]
        assert set(inputs) <= used, kind


def test_an_input_too_many_is_refused(tmp_path):
    b = Builder("float32")
    b.add("NEG", [b.input(2), b.input(2)], b.tensor([2]))
    with pytest.raises(fw.Error, match="do not suit"):
        fw.load(b.save(tmp_path))


def test_the_nodes_of_a_file_are_listed_under_their_origins(tmp_path):
    b = Builder("float32")
    b.add("LEAKY_RELU", [b.input(2)], b.tensor([2]), "LeakyRelu", alpha=0.5)
    assert tflite.list_nodes(b.save(tmp_path)) == [("t1", "LEAKY_RELU", {"alpha": 0.5})]
    assert fw.load(b.save(tmp_path)).nodes[-1].origins == ("t1",)
