import pytest

from fusewright.tools.report.folding import repeats


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("xy" + "abcab" * 6 + "z", [(2, 32, 5)]),
        ("abcdefghijklm" * 2, []),
        ("ab" * 5, []),
        ("a" * 30 + "x" + "bc" * 20, [(0, 30, 1), (31, 71, 2)]),
        (("x" + "ab" * 15) * 3, [(0, 93, 31)]),
        ("", []),
    ],
)
def test_repeats(text, found):
    assert repeats(text) == found
