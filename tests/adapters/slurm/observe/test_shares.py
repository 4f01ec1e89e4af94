"""Which Slurm jobs are jobs of part of a node, and which spares are opened to them."""

import pytest
from msgspec.structs import replace

from rackward.adapters.slurm.act.loans import Loan
from rackward.adapters.slurm.api.scontrol import SlurmJob, SlurmNode, _gpus
from rackward.adapters.slurm.marks import JobMark, with_note
from rackward.adapters.slurm.observe.reports import Observed, Reporter
from rackward.events import facts as f
from rackward.state.cluster import Cluster

TEXTS = ("reservation", "required", "constraint", "user", "account", "qos", "admin_comment", "batch_host")
JOB = SlurmJob(
    **dict.fromkeys(TEXTS, ""),
    **dict.fromkeys(("restarts", "segment"), 0),
    **dict.fromkeys(("size", "cpus", "gpus_a_node"), 1),
    **dict.fromkeys(("suspended", "exclusive", "heterogeneous"), False),
    name="1",
    phase="pending",
    reason="Resources",
    nodes=(),
    requeues=True,
    excluded=(),
    partition="main",
    comment="rackward:restart-safe",
    time_limit=None,
    mark=JobMark(),
)
RUNNING = replace(JOB, phase="running", nodes=("b",))


def observe(*jobs, gpus=4):
    nodes = {}
    for name in "ab":
        own = [job for job in jobs if name in job.nodes]
        node = SlurmNode(
            name, {"main"}, frozenset({"mixed" if own else "idle"}), 8, gpus, frozenset(), "", ""
        )
        used = {"gpus_used": sum(job.gpus_a_node for job in own), "cpus_used": sum(job.cpus for job in own)}
        nodes[name] = replace(node, **used)
    return Observed(
        {"r": ("a", "b")}, {}, dict.fromkeys("ab", "r"), nodes, {}, {job.name: job for job in jobs}
    )


def submitted(job, **more):
    facts = Reporter({}, place=False).full_report(Cluster(), observe(job, **more))
    return next((fact for fact in facts if isinstance(fact, f.JobSubmitted)), None)


@pytest.mark.parametrize(
    ("gres", "count"),
    [
        ("gres/gpu", 1),
        ("gres/gpu:b200", 1),
        ("gres:gpu:2", 2),
        ("cpu=2,gres/gpu:b200=3", 3),
        ("gpu:(null):2(IDX:0,3),nic:1", 2),
        ("gpu:b200:0(IDX:N/A)", 0),
        ("gres/vgpu:2,shard:gpu:8", 0),
    ],
)
def test_gpus_are_counted_however_slurm_writes_them(gres, count):
    assert _gpus(gres) == count


@pytest.mark.parametrize(
    ("changes", "kind", "gpus"),
    [
        ({}, "hosted", 1),
        ({"gpus_a_node": 0, "gpus_in_all": 3}, "hosted", 3),
        ({"gpus_a_node": 0, "gpus_in_all": 4}, "hosted", None),
        ({"exclusive": True, "cpus": 8}, "hosted", None),
        ({"comment": ""}, "foreign", 1),
        ({"gpus_a_node": 0}, "foreign", None),
        ({"size": 2, "nodes": ("a", "b")}, "foreign", None),
    ],
)
def test_only_a_job_of_one_node_that_opts_in_is_managed_beside_others(changes, kind, gpus):
    spec = submitted(replace(RUNNING, **changes)).spec

    assert (spec.kind, spec.gpus) == (kind, gpus)


def test_a_waiting_job_that_has_not_opted_in_stays_out_of_the_log():
    assert submitted(JOB).spec.gpus == 1
    assert submitted(replace(JOB, comment="")) is None


def test_a_job_is_left_alone_where_the_policy_has_the_wrong_number_of_gpus():
    fact = submitted(replace(RUNNING, gpus_a_node=4), gpus=8)

    assert (fact.spec.kind, fact.spec.partial) == ("foreign", True)
    assert "8 GPUs, and gpus_per_node is 4" in fact.note


def loan_beside(*running):
    return Loan(observe(*running), "ab", 60, lambda job: bool(job.comment))


def test_a_shared_spare_is_filled_before_an_idle_one_is_opened():
    loan = loan_beside(RUNNING)

    assert all(loan.promise(JOB, tried=False) for _ in range(3)) and loan.nodes == {"b"}
    assert [loan.promise(JOB, tried=False) for _ in range(5)] == [True] * 4 + [False]
    assert loan.nodes == {"a", "b"} and not loan.has_room


@pytest.mark.parametrize("tenant", [{"comment": ""}, {"cpus": 7}, {"gpus_a_node": 3}])
def test_a_spare_is_not_shared_with_a_job_that_would_stay_or_that_leaves_too_little(tenant):
    loan = loan_beside(replace(RUNNING, **tenant))

    assert loan.promise(replace(JOB, gpus_a_node=2, cpus=2), tried=False) and loan.nodes == {"a"}


def test_a_job_that_slurm_does_not_start_on_the_fullest_spare_gets_the_others_too():
    loan = loan_beside(RUNNING)

    assert loan.promise(JOB, tried=True) and loan.nodes == {"a", "b"}


def test_a_borrower_of_whole_nodes_gets_no_spare_that_is_shared_or_promised():
    loan, whole = loan_beside(RUNNING), replace(JOB, exclusive=True)

    assert not loan.promise(replace(whole, size=2), tried=False)
    assert loan.promise(replace(JOB, excluded=("b",)), tried=False)
    assert not loan.promise(whole, tried=False)


def notes(job):
    (reporter := Reporter({}, place=False)).full_report(Cluster(), observe(job))
    return [text for _, text in reporter.notes.values()]


@pytest.mark.parametrize("job", [JOB, RUNNING])
@pytest.mark.parametrize(
    ("words", "gpus", "told"),
    [
        ("hang-after=10s", 0, "so it is left alone: Rackward does not watch, repair or move it"),
        ("progres", 1, "invalid words: progres; its output is not watched for hangs"),
        ("hang-after=0", 1, "invalid words: hang-after=0; its output is not watched for hangs"),
        ("progress,hang-after=soon", 1, "invalid words: hang-after=soon"),
        ("rackward-notice[)=(", 1, "invalid words: rackward-notice[)=("),
    ],
)
def test_an_owner_is_told_once_of_words_that_have_no_effect(job, words, gpus, told):
    job = replace(job, comment=f"rackward:{words}", gpus_a_node=gpus, admin_comment="the site's")

    [text] = notes(job)

    assert text.endswith(told)
    noted = replace(job, admin_comment=with_note(job.admin_comment, text))
    assert not notes(noted) and "[" not in noted.admin_comment
    assert notes(replace(noted, comment="")) == [""]
    assert with_note(noted.admin_comment, "") == "the site's"


@pytest.mark.parametrize(
    "changes",
    [{"comment": "rackward:progress"}, {"comment": "", "gpus_a_node": 0}, {"heterogeneous": True}],
)
def test_no_note_goes_on_a_job_that_is_in_order_has_not_opted_in_or_has_components(changes):
    assert not notes(replace(RUNNING, **changes))


@pytest.mark.parametrize("word", ["min-nodes=0", "slice=x", "restartsafe", "signal=KILL", "class="])
def test_a_bad_word_about_something_else_says_nothing_of_hangs(word):
    [text] = notes(replace(JOB, comment=f"rackward:{word}", gpus_a_node=1))

    assert text.endswith(f"invalid words: {word}")
