"""For each variant, a small layer to which it applies. `tests/machine/test_variants.py` forces and checks each."""

EXAMPLES = {}


def example(*names):
    """Decorates a function that returns a layer, as a function of values, and then arrays for those values.

    The variants are forced together, and each must be reached.
    """
    return lambda function: EXAMPLES.setdefault(names, function)
