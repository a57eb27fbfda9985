"""The cpu target's code as an object file, a header and a weights file, for programs that have no Python."""
