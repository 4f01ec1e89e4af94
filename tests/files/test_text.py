import gzip
from collections.abc import Callable
from pathlib import Path

import pytest

from rackward.events.errors import InputError
from rackward.files.text import read_text

Save = Callable[..., Path]
TEXT = "name,cost\ncafé,5 €\n"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_ending_gives_the_same_text(saved: Save, encoding: str, ending: str) -> None:
    assert read_text(saved(TEXT.replace("\n", ending).encode(encoding))) == TEXT


def test_one_line_in_an_old_encoding_leaves_the_others_intact(saved: Save) -> None:
    assert read_text(saved(TEXT.encode() + TEXT.encode("cp1252"))) == TEXT * 2


def test_pasted_text_loses_its_colours_and_fences_but_keeps_its_line_numbers(saved: Save) -> None:
    assert read_text(saved("```csv\n\x1b[32mname\x1b[0m\n```\n")) == "\nname\n\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04sheet", "save the sheet as CSV"),
        (gzip.compress(b"name", mtime=0), "gunzip"),
        (b"name\nna\0me and more text", "line 2: a NUL byte"),
        (TEXT.encode("utf-16")[:-1], "line 2: the UTF-16 text is damaged"),
    ],
)
def test_a_file_that_is_not_text_is_named_for_what_it_is(saved: Save, content: bytes, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        read_text(saved(content))


def test_a_missing_file_and_a_folder_are_refused(tmp_path: Path) -> None:
    with pytest.raises(InputError, match="does not exist"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)


def test_a_file_over_the_limit_is_refused(saved: Save) -> None:
    assert read_text(saved("abc"), max_bytes=3) == "abc"
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(saved("abcd"), max_bytes=3)
