"""The examples in the manual's pages on graphs and gradients."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["graphs.md", "gradients.md"])
def test_examples_run_and_print_what_the_page_shows(page, capsys):
    text = (Path(__file__).parents[3] / "docs" / page).read_text()
    code, printed = ("".join(re.findall(f"```{kind}\n(.*?)```", text, re.DOTALL)) for kind in ("python", "text"))
    assert "assert" in code
    exec(code, {})
    assert capsys.readouterr().out == printed
