"""Kernels that choose elements by their values: argmax, sorting, top-k, compaction and suppression of boxes."""
