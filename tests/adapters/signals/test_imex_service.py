"""A node's own IMEX daemon, through a stand-in for nvidia-imex-ctl."""

import asyncio
import os
import socket

import pytest

from rackward.adapters.signals.imex import DOWN, PEERS_LOST
from rackward.adapters.signals.imex_service import read_live_imex
from rackward.adapters.signals.rules import load_rules
from support.imex import ImexNode, table


@pytest.fixture
def node(tmp_path, monkeypatch):
    node = ImexNode(tmp_path)
    monkeypatch.setenv("PATH", f"{node.bin}:{os.environ['PATH']}")
    return node


@pytest.fixture
def read(node):
    last, rules = None, load_rules()

    def read(timeout=30.0):
        nonlocal last
        last = asyncio.run(read_live_imex(rules, last, timeout=timeout, root=node.root))
        assert not last.unknown
        return [finding.rule for finding in last.findings if finding.severity and finding.link]

    return read


def test_a_node_is_out_while_its_daemon_is_down_or_cut_off(node, read):
    seen = [read()]
    for answer in [
        ("failed to connect",),
        ("UNAVAILABLE",),
        ("READY", table(apart=[0])),
        ("READY", table(down=range(1, 18), lost="N")),
        ("READY", table(down=[7])),
    ]:
        node.answers(*answer)
        seen.append(read())

    assert seen == [[], [DOWN], [DOWN], [PEERS_LOST], [PEERS_LOST], []]


def test_a_daemon_that_hangs_is_down(node, read):
    node.answers(None)

    assert read(timeout=0.2) == [DOWN]


@pytest.mark.parametrize(("apart", "found"), [([0], [PEERS_LOST]), ([7], [])])
def test_a_table_that_does_not_come_changes_nothing(node, read, apart, found):
    node.answers("READY", table(apart=apart))
    read()
    node.answers("READY", "")

    assert read() == found


@pytest.mark.parametrize("host", ["127.0.0.1", socket.gethostname()], ids=["address", "name"])
def test_a_node_that_an_old_version_does_not_mark_finds_itself(node, read, host):
    node.answers("READY", table(None, apart=[2]).replace("198.51.100.3 ", f"{host} "))

    assert read() == [PEERS_LOST]


@pytest.mark.parametrize(
    "set_up",
    [
        lambda node: node.enabled.unlink(),
        lambda node: (node.enabled.parent.parent / node.enabled.name).symlink_to("/dev/null"),
        lambda node: node.config.unlink(),
        lambda node: node.members.unlink(),
        lambda node: (node.members.write_text("# none\n198.51.100.1\n"), node.listed(after_boot=0)),
        lambda node: node.listed(after_boot=3600),
        lambda node: node.config.write_text("IMEX_CMD_ENABLED=0\n"),
        lambda node: node.answers("connect: Permission denied"),
    ],
    ids=["disabled", "masked", "no imex", "no list", "alone", "prolog", "cannot be asked", "not root"],
)
def test_a_daemon_that_need_not_run_or_cannot_be_asked_is_no_fault(node, read, set_up):
    node.answers("UNAVAILABLE")
    assert read() == [DOWN]

    set_up(node)

    assert read() == []


def test_a_jobs_list_counts_after_a_reboot_only_once_the_daemon_has_worked_with_it(node, read):
    node.listed(after_boot=3600)
    read()
    node.listed(after_boot=-60)
    seen = []
    for down in (range(1, 18), (), range(1, 18)):
        node.answers("READY", table(down=down))
        seen.append(read())

    assert seen == [[], [], [PEERS_LOST]]
