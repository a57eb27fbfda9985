"""The errors that a user can cause."""


class Error(Exception):
    """A problem with a model, an input or an option. The message names the cause."""


class GraphError(Error):
    """A node cannot be built from these operands and attributes."""


class InputError(Error):
    """The arrays passed to a model do not suit it."""


class UnsupportedError(Error):
    """The model is valid, but uses something that Fusewright or the chosen target lacks."""
