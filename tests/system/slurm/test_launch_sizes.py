"""Jobs with standbys that shrink, grow or are requeued, on a real Slurm of three racks of six."""

import sys
from pathlib import Path

import pytest

from support.cli import COMMAND, Cli
from support.slurm import EAGER, slurm_lab
from support.slurm_site import Site

pytestmark = pytest.mark.full

RANK = 'echo "$RACKWARD_NODE" >>ranks-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}; exec sleep 86399'


@pytest.fixture(scope="module")
def lab():
    if sys.base_prefix == "/usr":
        pytest.skip("the lab has a /usr of its own, so this needs a Python that is installed elsewhere")
    share = (Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[3])
    with slurm_lab(racks=3, conf=EAGER, share=share, rack_size=6) as lab:
        yield lab


@pytest.fixture
def site(lab, tmp_path, nats_binary):
    if lab.jobs():
        lab.reset()
    return Site(lab, Cli(tmp_path, nats_binary))


def submit(site, words="", flags=""):
    script = (
        f"export PATH={COMMAND.parent}:/usr/bin; exec rackward launch --lease 15 {flags} -- bash -c '{RANK}'"
    )
    words = f"slice=4,standby=2,restart-safe{words}"
    return site.submit(12, words, "--segment=6", "--no-kill", "--open-mode=append", script=script)


def train(site, words="", flags=""):
    """On r01 and r02, with r03 taken by a job that is returned too."""
    other = site.submit(site.lab.racks["r03"], user="bob")
    job = submit(site, words, flags)
    trains_in(site, job, "r01", "r02")
    return job, other


def trains_in(site, job, *racks, run=0):
    """Waits until that run has started a slice in each of these racks, and Rackward knows of no others."""
    lab, ranks = site.lab, [node for rack in racks for node in site.lab.racks[rack][:4]]
    file = lab.work / f"ranks-{job}-{run}"
    lab.wait(lambda: file.exists() and {*ranks} <= {*file.read_text().split()}, f"run {run} in {racks}")

    def agrees(status):
        known = status["jobs"].get(job, {})
        return known.get("state") == "running" and known["nodes"] == ranks

    site.status_when(agrees, f"Rackward to have the job in {racks}")
    assert lab.job(job).restarts == run


def crash(lab, *nodes):
    for node in nodes:
        lab.crash(node)
    lab.run("scontrol", "update", f"NodeName={','.join(nodes)}", "State=DOWN", "Reason=Not responding")


def test_the_launcher_drops_a_slice_in_place_and_the_job_grows_by_a_requeue(site, lab):
    with site.up(restart_time=1):
        job, _ = train(site, ",min-nodes=4")

        site.fail(*(failed := lab.racks["r02"][:3]))

        trains_in(site, job, "r01")
        assert [event["by_host"] for event in site.events("--type", "job_resized")] == [True]
        rival = site.submit(6, None, user="bob")

        site.cli.run("node", "return", *failed)

        trains_in(site, job, "r01", "r02", run=1)
        assert lab.job(rival).state == "PENDING"
        site.cli.run("replay", "--verify")


def test_a_job_starts_with_one_segment_and_does_not_grow_while_its_owner_holds_it(site, lab):
    other = site.submit([*lab.racks["r02"], *lab.racks["r03"]], None, "--segment=6", user="bob")
    with site.up(restart_time=1):
        job = submit(site, ",min-nodes=4")
        trains_in(site, job, "r01")
        lab.run("scontrol", "hold", job)
        lab.wait(lambda: "it is held" in site.admin_comment(job), "the note")

        lab.run("scancel", other)

        lab.wait(lambda: site.events("--type", "job_ended"), "the other job to end")
        assert not site.events("--type", "plan_started") and lab.job(job).restarts == 0

        lab.run("scontrol", "release", job)

        trains_in(site, job, "r01", "r02", run=1)


def test_a_job_with_min_slices_outlives_a_whole_rack_and_grows_onto_another(site, lab):
    with site.up(restart_time=1):
        job, other = train(site, flags="--min-slices 1")

        crash(lab, *lab.racks["r02"])
        trains_in(site, job, "r01")

        lab.run("scancel", other)
        trains_in(site, job, "r01", "r03", run=1)


def test_a_job_that_loses_its_launcher_comes_back_smaller_ahead_of_a_waiting_job(site, lab):
    with site.up():
        job, _ = train(site, ",min-nodes=4")
        rival = site.submit(6, None, "--segment=6", user="bob")
        lab.run("scontrol", "update", f"JobId={rival}", "Priority=4294967000")

        crash(lab, "r01n01")

        trains_in(site, job, "r02", run=1)
        assert lab.running(job) == {*lab.racks["r02"]} and lab.job(rival).state == "PENDING"


def test_a_job_with_no_standby_left_keeps_its_survivors_until_it_has_a_full_set(site, lab):
    with site.up():
        job, other = train(site)
        rival = site.submit(6, None, user="bob")
        lab.run("scontrol", "update", f"JobId={rival}", "Priority=4294967000")

        site.fail(*lab.racks["r02"][:3])

        lab.wait(lambda: lab.job(job).reservation and lab.job(job).state == "PENDING", "the requeue")
        assert {*lab.racks["r01"], *lab.racks["r02"][3:]} <= lab.reserved()
        assert lab.job(rival).state == "PENDING"

        lab.run("scancel", other)

        trains_in(site, job, "r01", "r03", run=1)
        site.cli.run("replay", "--verify")
