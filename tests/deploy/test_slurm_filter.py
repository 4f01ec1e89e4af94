"""The submit filter in a real Slurm."""

import json
from pathlib import Path

import pytest

from support.slurm import slurm_lab

FILTER = (Path(__file__).parents[2] / "deploy/slurm/job_submit.lua").read_text()
PARTITIONS = "".join(f"PartitionName={name} Nodes=ALL\n" for name in ("admin", "train", "pinned"))
SITE = {
    "-- { name": "{ name",
    "rules = {}": "rules = { train = 8 }",
    "hold_and_pin = {}": "hold_and_pin = { pinned = true }",
}


def install(lab, text=FILTER):
    for example, own in SITE.items():
        assert example in text
        text = text.replace(example, own)
    for name in ("job_submit.lua", "cli_filter.lua"):
        (lab.root / "etc/slurm" / name).write_text(text)


@pytest.fixture(scope="module")
def both():
    with slurm_lab(conf=f"{PARTITIONS}JobSubmitPlugins=lua\nCliFilterPlugins=lua", prepare=install) as lab:
        yield lab


@pytest.fixture(scope="module")
def controller_only():
    with slurm_lab(conf=f"{PARTITIONS}JobSubmitPlugins=lua", prepare=install) as lab:
        yield lab


def sees_segment(lab):
    return tuple(map(int, lab.version.split("."))) >= (25, 11, 2)


def submit(lab, options):
    return lab.sbatch("--exclusive", *options.split(), user="alice")


def comment_of(lab, options):
    job = submit(lab, f"--hold {options}")
    return json.loads(lab.run("scontrol", "--json", "show", "job", job))["jobs"][0]["comment"]


def refusal(lab, options):
    done = lab.attempt("sbatch", "--hold", *options.split(), "--wrap=true", user="alice")
    assert done.returncode, done.stdout
    return done.stderr


def nodes_by_rack(lab, options):
    job = submit(lab, options)
    nodes = lab.running(job)
    lab.run("scancel", job)
    lab.wait(lambda: lab.job(job).state == "CANCELLED", "the nodes to come free")
    return sorted(filter(None, (len(nodes & set(rack)) for rack in lab.racks.values())))


def test_a_slice_becomes_the_segment(both):
    assert nodes_by_rack(both, "-N20") != [10, 10]
    assert nodes_by_rack(both, "-N20 --comment=rackward:slice=10") == [10, 10]


def test_rackwards_test_of_nodes_gets_no_segment(both):
    name, nodes = "rackward_default.test-a1", "r03n[01-17]"
    when = ("StartTime=now", "Duration=1", "Flags=OVERLAP,IGNORE_JOBS")
    both.run("scontrol", "create", f"ReservationName={name}", f"Nodes={nodes}", "Users=root", *when)
    job = both.sbatch(
        "-N17", "-w", nodes, "-p", "train", "--exclusive", f"--reservation={name}", script="true"
    )
    both.wait(lambda: both.job(job).state == "COMPLETED", "the job")
    both.run("scontrol", "delete", f"ReservationName={name}")


def test_a_partition_with_a_rule_gets_segments_and_no_comment(both):
    assert nodes_by_rack(both, "-N21 -p train") == [7, 14]
    assert comment_of(both, "-N21 -p train") == ""


@pytest.mark.parametrize(
    ("options", "comment"),
    [
        ("-N32 --comment=rackward:class=moe", "rackward:slice=16,class=moe"),
        ("-N24 --comment=rackward:class=MoE", "rackward:slice=12,class=MoE"),
        ("-N32 --comment=rackward:restart-safe", "rackward:slice=4,restart-safe"),
        ("-N6 --comment=rackward:", "rackward:slice=1"),
        ("-N32 --segment=8 --comment=rackward:restart-safe", "rackward:slice=8,restart-safe"),
        ("-N36 --segment=18 --comment=rackward:standby=2", "rackward:slice=16,standby=2"),
        ("-N18 --comment=rackward:slice=16,standby=2", "rackward:slice=16,standby=2"),
        ("-N32 --comment=rackward:class=moe,min-nodes=16", "rackward:slice=16,class=moe,min-nodes=16"),
        ("-N16-48 --comment=rackward:slice=16,min-nodes=32", "rackward:slice=16,min-nodes=32"),
        ("-N6 --comment=team;Rackward", "team;Rackward:slice=1"),
        ("-N32 --comment=not-rackward:slice=18", "not-rackward:slice=18"),
        ("-N32 --comment=100%s", "100%s"),
        ("-N36 --segment=18 -p admin", ""),
    ],
)
def test_the_comment_records_the_slice_that_was_chosen(both, options, comment):
    assert comment_of(both, options) == comment


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("-N36 --segment=18", "fault number 1 there stops the job. Use --segment=16"),
        ("-N36 --segment=18 --comment=rackward:standby=1", "fault number 2"),
        ("-N36 --comment=rackward:slice=18", "slice=16,standby=2"),
        ("-N20 --comment=rackward:slice=16,standby=4", "does not fit a rack"),
        ("-N20 --comment=rackward:slice=16", "not a multiple of 16"),
        ("-N32 --segment=8 --comment=rackward:slice=16", "leave out --segment"),
        ("-N4 --comment=rackward:slice=%s%n", "needs a whole number"),
        ("-N4 --comment=rackward:slice=0", "needs a whole number"),
        ("-N4 --comment=rackward:min-nodes=half", "min-nodes in the comment needs a whole number"),
        ("-N4 --comment=rackward:min-nodes=8", "more than the job's 4 nodes"),
        ("-N36 --comment=rackward:slice=16,standby=2,min-nodes=36", "32 nodes besides its standbys"),
        ("-N4 --comment=rackward:class=huge", "moe, dense"),
    ],
)
def test_a_refusal_gives_the_reason(both, options, reason):
    assert reason in refusal(both, options)


def test_steps_inside_a_job_are_left_alone(both):
    job = both.sbatch("-N2", "-p", "train", "-o", "steps.out", script="srun -N1 -n1 echo ran")
    both.wait(lambda: both.job(job).state == "COMPLETED", "the job to end")
    assert (both.work / "steps.out").read_text() == "ran\n"


def test_only_jobs_that_opt_in_wait_for_pinning(both):
    job = submit(both, "-N4 -p pinned --comment=rackward:slice=4")
    both.wait(lambda: both.job(job).reason == "BeginTime", "the job to wait")
    assert nodes_by_rack(both, "-N4 -p pinned") == [4]


@pytest.mark.parametrize("options", ["-N1", "-N1 --exclusive --array=1", "-N1 --exclusive : -N1 --exclusive"])
def test_a_job_that_rackward_would_not_place_does_not_wait_for_it(both, options):
    job = both.sbatch("-p", "pinned", "--comment=rackward:slice=1", *options.split(), script="true")
    assert "waiting=" not in both.show_job(job)
    both.run("scancel", job)


def test_the_controller_alone_refuses_a_slice_of_a_whole_rack(controller_only):
    assert "fault number 1" in refusal(controller_only, "-N36 --comment=rackward:slice=18")


def test_the_controller_alone_handles_segments_only_where_slurm_shows_them(controller_only):
    if sees_segment(controller_only):
        assert "fault number 1" in refusal(controller_only, "-N36 --segment=18")
        assert nodes_by_rack(controller_only, "-N20 --comment=rackward:class=moe") == [10, 10]
    else:
        assert comment_of(controller_only, "-N36 --segment=18 --comment=rackward:") == "rackward:"


def test_a_mistake_in_the_site_table_lets_jobs_through():
    broken = FILTER.replace("max_slice = 16", "max_slices = 16")
    with slurm_lab(1, "JobSubmitPlugins=lua", prepare=lambda lab: install(lab, broken)) as lab:
        assert comment_of(lab, "-N4 --comment=rackward:slice=4") == "rackward:slice=4"
