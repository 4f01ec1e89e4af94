"""What an owner reads: why, what would change it, and nothing that takes Rackward's commands."""

import ast
import re
from pathlib import Path

import pytest

from rackward.adapters.kubernetes.act.tell.wording import for_owner, of_notice
from rackward.adapters.kubernetes.api.objects import Meta
from rackward.adapters.kubernetes.observe.gangs import Gang
from rackward.adapters.kubernetes.observe.workloads.blueprint import PLAIN_PODS
from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.reasons import _SENTENCES
from rackward.runtime.loops.notices import Notices
from support.scenario import Scenario

ROOT = Path(__file__).parents[5]
GANG = Gang(kind=PLAIN_PODS, meta=Meta(), name="default/llm", size=0)
# These answer an administrator's command or come only from Slurm, so no gang is told of them.
NOT_FOR_GANGS = {"no_test", "return_first", "no_gpu_sharing"}


def cluster(racks="a", **policy):
    s = Scenario(racks, **policy)
    s.tell(f.SourceSynced("kubernetes"))
    return s


def told(s, job="llm"):
    notices = Notices()
    [notice] = [each for _ in range(2) for each in notices.due(s.cluster, s.world.now) if each.job == job]
    return of_notice(notice, s.cluster.jobs[job], GANG, None)


def test_no_sentence_that_can_reach_a_gang_names_a_command_or_a_flag():
    texts = [text for code, text in _SENTENCES.items() if code not in NOT_FOR_GANGS and "`rack_" not in text]
    for name in (
        "pools",
        *(f"explain/{each}" for each in ("wait_reasons", "blockers", "stalls", "deadlines")),
    ):
        tree = ast.parse((ROOT / f"analysis/{name}.py").read_text())
        docs = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        constants = (
            node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in docs
        )
        texts += [node.value for node in constants if isinstance(node.value, str)]
    commands = [text for text in texts if re.search(r"`|--\w|the host\b", text)]

    assert len(commands) >= 8
    assert [text for text in map(for_owner, commands) if re.search(r"`|--\w|the host\b", text)] == []


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"nodes": 20, "slice": 16}, "ask for a slice of 10. Change the annotation rackward.dev/slice."),
        ({"nodes": 18, "slice": 18}, "is above the site's limit of 16"),
        ({"nodes": 4, "workload_class": "slice"}, "Change the annotation rackward.dev/class."),
        ({"nodes": 4, "pool": "class"}, "Change the annotation rackward.dev/pool."),
        ({"nodes": 8, "slice": 4, "spread": True}, "rackward.dev/slice, or remove rackward.dev/spread."),
    ],
)
def test_a_rejection_names_the_annotation_that_is_at_fault(asked, words):
    s = cluster(max_slice=16)
    s.submit("llm", **asked)

    assert told(s).reason == "Rejected" and words in told(s).message


def test_a_gang_that_would_fit_in_smaller_slices_is_told_the_annotation():
    s = cluster("a b", defrag=False)
    for rack in "ab":
        s.running(f"on-{rack}", 7, rack)
    s.submit("llm", 16, slice=16)

    assert told(s).message.endswith('with the annotation rackward.dev/slice: "8", it would fit now')


def test_a_small_gang_is_told_how_to_borrow_spares():
    s = cluster()
    s.submit("first", 16)
    s.submit("llm", 2)

    assert 'rackward.dev/restart-safe: "true", it could borrow spares' in told(s).message


def test_a_gang_whose_selector_matches_no_node_is_told_of_the_selector():
    s = cluster()
    s.submit("llm", 2, Terms(racks=(), restriction="its nodeSelector gpu=gb300"))

    assert re.search("nodeSelector gpu=gb300 allows no node.*a pod template that allows", told(s).message)


def test_a_pause_is_for_an_administrator_to_end():
    s = cluster()
    s.pause()
    s.submit("llm", 2)

    assert told(s).message == "Pool default is paused, until an administrator ends that"


def test_a_degraded_gang_is_told_what_its_rank_needs():
    s = cluster()
    s.submit("llm", 16)
    s.fail("a17", "a18", "a03")

    reason, message, ranks = told(s)

    assert (reason, ranks) == ("Degraded", {2}) and "a03" in message and "node in the same rack" in message


def test_the_docs_list_every_reason():
    reasons = set()
    for file in (ROOT / "adapters/kubernetes").rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)):
            if re.search(r"emit_(node_)?event$|^Said$|\._(tell|pause)$", ast.unparse(call.func)):
                reasons.update(re.findall(r"'((?:[A-Z][a-z]+)+)'", " ".join(map(ast.unparse, call.args))))
    page = (ROOT / "docs/run-jobs/kubectl.md").read_text()

    assert len(reasons) > 8 and {each for each in reasons if f"`{each}`" not in page} == set()
