"""Saved output of nvidia-imex-ctl."""

import pytest

from rackward.adapters.signals.imex import DOWN, PEERS_LOST, read_imex, split_imex
from rackward.adapters.signals.rules import load_rules
from support.imex import document, table

RULES = load_rules()


def verdict(text):
    reading = read_imex(split_imex(text)[0], RULES)
    return "unknown" if reading.unknown else "".join(each.rule for each in reading.findings if each.severity)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("READY\n", ""),
        ("UNAVAILABLE\n", DOWN),
        ("SHUTTING_DOWN\n", DOWN),
        ("WAITING_FOR_PEERS\n", PEERS_LOST),
        ("Failed to read node configuration file /etc/nvidia-imex/nodes_config.cfg\n", ""),
        (table(), ""),
        (table(None), ""),
        (table(size=1), ""),
        (table(down=[1], size=2), ""),
        (table(down=range(1, 18)), PEERS_LOST),
        (table(None, down=range(18)), DOWN),
        (table(None, down=[3]), "unknown"),
        ("READY\n" + table(None, down=[3]), ""),
        ("READY\n" + table(None, apart=[3]), "unknown"),
        (table()[:-200], "unknown"),
        (table(down=[0]) + table(), ""),
        (table() + table(down=[0]).replace("UNAVAILABLE", "*UNAVAILABLE*").replace(" I", " *I*"), DOWN),
        (document(), ""),
        (document(down=range(18)), DOWN),
        (document(down=[3]), "unknown"),
        (document(down=[3]) + "\nREADY\n", ""),
        (document()[:-200], "unknown"),
    ],
    ids=lambda each: str(len(each)),
)
def test_each_form_is_judged_however_it_was_saved(text, expected):
    indented = "".join(f"    {line}" for line in text.splitlines(keepends=True))
    saved = (text, "\ufeff" + text.replace("\n", "\r\n"), f"$ nvidia-imex-ctl\n{text}\n$ ", indented)

    assert [verdict(each) for each in saved] == [expected] * 4


@pytest.mark.parametrize(
    ("fault", "out"),
    [
        ({"down": [4]}, {4: DOWN}),
        ({"down": range(12)}, dict.fromkeys(range(12), DOWN)),
        ({"apart": [4]}, {4: PEERS_LOST}),
        ({"apart": [4, 5], "lost": "!V!"}, {4: PEERS_LOST, 5: PEERS_LOST}),
        ({"apart": range(9)}, {}),
    ],
)
def test_a_fault_takes_out_only_the_nodes_that_have_it(fault, out):
    assert {here: found for here in range(18) if (found := verdict(table(here, **fault)))} == out


def test_the_unused_places_of_a_compute_domain_are_no_lost_peers():
    assert verdict(table(down=range(1, 18), lost="N")) == ""


@pytest.mark.parametrize("text", [table(), document() + "\n", "READY\n"], ids=["table", "json", "state"])
def test_other_lines_of_the_file_keep_their_numbers(text):
    rest = split_imex(f"before\n{text}after\n")[1].splitlines()

    assert rest == ["before", *[""] * text.count("\n"), "after"]
