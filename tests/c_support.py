"""Builds models as C, for this machine under the sanitizers and for the emulated Cortex-M4."""

import shutil

import pytest

import fusewright as fw
from benchmarks.harness import Board, Host
from examples.firmware import board


def need_tools(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"{' and '.join(missing)} must be installed")


def need_board():
    need_tools(*board.missing_tools())


def on_host(graph, folder, **options):
    need_tools("cc")
    return Host(fw.emit_c(graph, **options), folder)


def on_board(graph, folder, flags=("-O2",), linked=(), **options):
    need_board()
    return Board(fw.emit_c(graph, cpu="cortex-m4", **options), folder, flags, linked)
