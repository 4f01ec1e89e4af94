"""Jobs with `min-nodes` on a real Slurm of two racks of six, which Rackward resizes by a requeue."""

import re

import pytest

pytestmark = pytest.mark.full

WORDS = "slice=4,min-nodes=4,restart-safe"
SIGN = "echo $SLURM_JOB_NUM_NODES/${SLURM_NTASKS:-unset} >>sizes-$SLURM_JOB_ID; exec sleep 86400"


def submit(site, *options, nodes=8, words=WORDS):
    return site.submit(nodes, words, "--segment=4", *options, script=SIGN)


def sizes(site, job, runs):
    """The nodes and tasks that its script was given, once it has started that often."""
    file = site.lab.work / f"sizes-{job}"
    site.lab.wait(lambda: file.exists() and len(file.read_text().split()) >= runs, f"{runs} runs")
    return file.read_text().split()


def request(site, job):
    return re.search(r"NumNodes=(\S+) NumCPUs=\d+ NumTasks=(\d+)", site.lab.show_job(job)).groups()


def shrink(site, job):
    """Rack r02 loses a rank and both spares. Returns those nodes."""
    nodes, rack = site.protects(job), set(site.lab.racks["r02"])
    failed = [min(nodes & rack), *(rack - nodes)]
    assert "goes on with 4 of its 8 nodes" in site.cli.run("node", "fail", *failed).stdout
    assert site.runs_again(job, without=failed[0]) == nodes - rack
    site.sees(job, "running")
    return failed


@pytest.mark.parametrize(
    ("options", "full", "small"),
    [
        ("-c4", "8/unset", "4/unset"),
        ("-n8", "8/8", "4/4"),
        ("-n16", "8/16", "4/8"),
        ("--ntasks-per-node=2", "8/16", "4/8"),
    ],
)
def test_a_job_shrinks_onto_its_survivors_and_grows_back_under_a_new_rackward(
    small_site, options, full, small
):
    site, lab = small_site, small_site.lab
    job = submit(site, options)
    with site.up(restart_time=1) as running:
        site.protects(job)
        rival = site.submit(4, None, user="bob")
        failed = shrink(site, job)
        assert sizes(site, job, 2) == [full, small] and lab.job(rival).state == "PENDING"
        lab.run("scancel", rival)
        site.kill_9(running)

    with site.up(restart_time=1):
        site.cli.run("node", "return", *failed)

        assert sizes(site, job, 3) == [full, small, full]
        assert len(site.sees(job, "running")["jobs"][job]["nodes"]) == 8
        assert "rackward-size" not in site.admin_comment(job)
        site.cli.run("replay", "--verify")


def test_a_shrunken_job_that_its_owner_requeues_and_holds_asks_for_its_full_size_again(small_site):
    site, lab = small_site, small_site.lab
    job = submit(site, "-n16")
    with site.up(fault_window=1):
        shrink(site, job)

        lab.run("scontrol", "requeuehold", job)

        lab.wait(lambda: "rackward-size" not in site.admin_comment(job), "its size")
        assert request(site, job) == ("8-8", "16") and lab.job(job).held


def test_a_release_gives_a_waiting_job_its_size_back_and_names_one_that_runs_shrunken(small_site):
    site, lab = small_site, small_site.lab
    job = submit(site, "-n16")
    with site.up():
        shrink(site, job)
        told = site.cli.run("release", "--dry-run", "--config", site.configure()).stdout
        assert "runs on 4 of its 8 nodes" in told
        site.cli.run("pause")
        lab.run("scontrol", "requeuehold", job)
        lab.wait(lambda: lab.job(job).state == "PENDING", "the requeue")
        assert request(site, job) == ("4-4", "8")

        site.cli.run("release")

        assert request(site, job) == ("8-8", "16")


def test_the_owner_can_restore_the_size_of_a_job_that_a_release_left_small(small_site):
    site, lab = small_site, small_site.lab
    job = submit(site, "-n16")
    with site.up():
        shrink(site, job)
        site.cli.run("release", "--return-nodes")
    assert lab.job(job).restarts == 1 and "asked=8-8 tasks=16" in site.admin_comment(job)

    lab.run("scontrol", "requeuehold", job)
    lab.wait(lambda: lab.job(job).state == "PENDING", "the requeue")
    lab.run("scontrol", "update", f"JobId={job}", "NumNodes=8-8", "NumTasks=16")
    # slurmd refuses a start in the second of the requeue, as a revoked credential.
    lab.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
    lab.run("scontrol", "release", job)

    assert sizes(site, job, 3) == ["8/16", "4/8", "8/16"]


def test_a_job_starts_at_its_least_size_and_grows_when_the_other_rack_is_free(small_site):
    site, lab = small_site, small_site.lab
    other = site.submit(lab.racks["r02"], user="bob")
    with site.up(restart_time=1):
        job = submit(site)
        assert sizes(site, job, 1) == ["4/unset"]

        lab.run("scancel", other)

        assert sizes(site, job, 2) == ["4/unset", "8/unset"]


def test_a_job_grows_once_it_has_saved_and_one_that_cannot_save_stays_small(small_site):
    site, lab = small_site, small_site.lab
    other = site.submit(lab.racks["r02"], user="bob")
    with site.up(restart_time=1):
        job = submit(site, words="slice=4,min-nodes=4")
        sizes(site, job, 1)
        site.sees(job, "running")
        lab.run("scancel", other)
        lab.wait(lambda: site.events("--type", "job_ended"), "the other job to end")

        assert "does not grow, since it is not restart-safe" in " ".join(
            site.cli.run("explain", job).stdout.split()
        )
        assert not site.events("--type", "plan_started") and lab.job(job).restarts == 0

        lab.run("scancel", job)
        other = site.submit(lab.racks["r02"], user="bob")
        script = f"trap 'echo saved >>sizes-$SLURM_JOB_ID; exit' USR1; ({SIGN}) & wait"
        job = site.submit(8, "slice=4,min-nodes=4,signal=USR1,checkpoint=1m", "--segment=4", script=script)
        sizes(site, job, 1)
        lab.run("scancel", other)

        assert sizes(site, job, 3) == ["4/unset", "saved", "8/unset"]


def test_a_job_that_asked_for_a_range_is_repaired_at_the_size_that_slurm_gave_it(small_site):
    site, lab = small_site, small_site.lab
    job = lab.sbatch("-N2-4", "--exclusive", "--comment=rackward:slice=1", user="alice")
    with site.up(fault_window=1):
        site.sees(job, "running")
        nodes = lab.running(job)

        site.fail(failed := min(nodes))

        assert len(again := site.runs_again(job, without=failed)) == len(nodes) and again > nodes - {failed}

        lab.run("scontrol", "requeuehold", job)

        lab.wait(lambda: request(site, job)[0] == "2-4", "its range")


def test_the_owner_is_told_why_min_nodes_has_no_effect(small_site):
    site = small_site
    told = {
        submit(site, "--hold", words="slice=4,min-nodes=12"): "12 is more than the job's 8 nodes",
        submit(site, "--hold", words="slice=4,min-nodes=x"): "invalid words: min-nodes",
        submit(site, "--hold", "-n9"): "its tasks do not divide evenly",
        submit(site, "--hold", "--no-requeue"): "another size: it is not a batch job",
        site.submit(2, "slice=1,min-nodes=1", "--hold", "--gpus=8"): "use --gpus-per-node",
    }
    with site.up():
        site.lab.wait(lambda: all(text in site.admin_comment(job) for job, text in told.items()), "notes")


def test_a_job_shrinks_for_maintenance_grows_back_and_is_told_of_a_later_failure(small_site):
    site, lab = small_site, small_site.lab
    job = submit(site, words=f"{WORDS},checkpoint=1s")
    with site.up(restart_time=1):
        site.protects(job)
        site.cli.run("rack", "drain", "r02", "--wait")
        assert sizes(site, job, 2) == ["8/unset", "4/unset"]
        assert "r02 has a maintenance window" in site.admin_comment(job)

        site.cli.run("rack", "resume", "r02")
        assert sizes(site, job, 3)[-1] == "8/unset"
        nodes = site.protects(job)
        head = re.search(r"BatchHost=(\S+)", lab.show_job(job))[1]
        [rack] = (set(rack) for rack in lab.racks.values() if head in rack)
        site.cli.run("node", "drain", *(rack - nodes))

        lab.run("scontrol", "update", f"nodename={head}", "state=down", "reason=test")

        assert sizes(site, job, 4)[-1] == "4/unset"
        assert f"requeued because {head} failed" in site.admin_comment(job)
        site.cli.run("replay", "--verify")
