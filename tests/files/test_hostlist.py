import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackward.events.errors import InputError
from rackward.files.hostlist import MAX_NAMES, compress, count, expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ""),
        ("a,,b c\nd", "a b c d"),
        ("n[01-03,07]", "n01 n02 n03 n07"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[1-03]", "n1 n2 n3"),
        ("n[098-100]", "n098 n099 n100"),
        ("n[3, 1, 1]", "n3 n1 n1"),
        ("r[1-2]-n[1-2]", "r1-n1 r1-n2 r2-n1 r2-n2"),
        ("n[1-2].ib,login", "n1.ib n2.ib login"),
    ],
)
def test_a_host_list_keeps_its_order_padding_and_repeats(text: str, names: str) -> None:
    assert expand(text) == names.split()
    assert count(text) == len(names.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[1-4", "unmatched"),
        ("n1-4]", "unmatched"),
        ("n[[1-4]]", "unmatched"),
        ("n[]", "broken range"),
        ("n[1-]", "broken range"),
        ("n[a-c]", "broken range"),
        ("n[9-1]", "backwards: write 1-9"),
        ("n1;n2", "separate names with commas"),
        ("n" * 256, "over 255 characters"),
        ("n[1-1000000000]", "more than 1,000,000"),
        ("a[1-1000]b[1-1000]c[1-1000]", "more than 1,000,000"),
        ("a[1-600000],b[1-600000]", "more than 1,000,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_or_huge_host_list_is_refused_with_its_cause(text: str, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        expand(text)


def test_the_limit_itself_is_allowed() -> None:
    assert count("a[1-1000]b[1-1000]") == MAX_NAMES


def test_compressing_joins_neighbours_and_keeps_the_order() -> None:
    assert compress(["n08", "n09", "n10", "n03", "login", "m1", "n04"]) == "n[08-10,03],login,m1,n04"


@given(st.lists(st.from_regex(r"(n|r1-n)0{0,2}(8|9|10|11|99|100)?(\.ib)?", fullmatch=True)))
def test_compressed_names_expand_to_the_same_names(names: list[str]) -> None:
    assert expand(compress(names)) == names
