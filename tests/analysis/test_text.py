import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackward.analysis.text import host_list, listed, plain


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\x1b[2Jb", r"a\x1b[2Jb"),
        ("two\nlines\r", r"two\nlines\r"),
        ("\x9b\u202e\u2066\u2028", r"\x9b\u202e\u2066\u2028"),
        ("[bold]訓練 é[/bold] r[01-04]", "[bold]訓練 é[/bold] r[01-04]"),
    ],
)
def test_only_invisible_characters_are_escaped(text, shown):
    assert plain(text) == shown


@given(st.text())
def test_any_text_becomes_printable(text):
    assert plain(text).isprintable()


def test_a_long_list_counts_what_it_leaves_out():
    assert listed(list("abc")) == "a, b and c"
    assert listed(list("abcdefghij")) == "a, b, c and 7 more"
    names = [f"r{rack:03}-n01" for rack in range(1000)]
    assert host_list(names, 20) == "r000-n01,r001-n01 and 998 more"
