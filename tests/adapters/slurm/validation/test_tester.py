"""The site's test as a job of a real Slurm, where KillWait is longer than any test here waits."""

import asyncio
import itertools
import os

import pytest
from msgspec.structs import replace

from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.standalone import Standalone
from rackward.adapters.base.validation import MAX_OUTPUT, NodeTest, Ran
from rackward.adapters.slurm.backend import Options, Slurm, check_setup, list_marks
from rackward.adapters.slurm.observe import reports
from rackward.events.decisions import PolicySet
from rackward.events.reasons import because
from rackward.events.settings import Policy, Settings, ValidationSettings
from rackward.state.cluster import Cluster
from rackward.state.fences import RackFence
from rackward.state.fold.fleet import set_policy
from support.slurm import EAGER, slurm_lab

CONF = f"""{EAGER}
KillWait=600
PartitionName=short Nodes=r01n[01-03] MaxTime=1 Hidden=YES"""
NODE = "r01n02"
STUBBORN = "trap '' TERM; echo $$ >{work}/pid-$(hostname); while :; do sleep 1; done"
IDS = itertools.count()
full = pytest.mark.full


@pytest.fixture(scope="module")
def shared_lab():
    with slurm_lab(racks=1, conf=CONF, rack_size=4) as lab:
        yield lab


class Bench:
    def __init__(self, lab):
        self.lab, self.work = lab, lab.work / f"case-{next(IDS)}"
        self.work.mkdir()
        (folder := self.work / "100%j out").mkdir(mode=0o700)
        self.options = Options(poll=0.1, test_output=str(folder))

    def backend(self, lapse=900.0, mode="enforce", **options):
        """As in a new process."""
        cluster = Cluster()
        settings = Settings(mode=mode, validation=ValidationSettings(), policy=Policy(fail_open_after=lapse))
        set_policy(cluster, PolicySet(settings, cause="", reason=because("seeded")), "")
        return Slurm(replace(self.options, **options), Standalone(cluster))

    def test(self, script="true", nodes=(NODE,), command=(), timeout=120.0, start_timeout=60.0):
        return NodeTest(
            id=f"t-{next(IDS)}",
            pool="default",
            rack="r01",
            nodes=nodes,
            command=command or ("bash", "-c", script.replace("{work}", str(self.work))),
            timeout=timeout,
            start_timeout=start_timeout,
        )

    async def run(self, *script, **more):
        return await self.backend().tester.run(self.test(*script, **more))

    async def until(self, condition, what):
        return await asyncio.to_thread(self.lab.wait, condition, what)

    async def started(self, test, backend=None):
        """The task that runs a test of `STUBBORN`, and its job."""
        task = asyncio.create_task((backend or self.backend()).tester.run(test))
        await self.until(lambda: task.done() or len(self.pids()) == len(test.nodes), "the test to start")
        assert not task.done(), task.result()
        return task, self.lab.run("squeue", "-h", "--me", "--format=%i").strip()

    def pids(self):
        return [pid for file in self.work.glob("pid-*") if (pid := file.read_text().strip())]

    async def all_gone(self):
        await self.until(lambda: not self.lab.run("squeue", "-h", "--all"), "the job to go")
        assert not self.lab.reservations()
        for pid in self.pids():
            assert self.lab.attempt("test", "-e", f"/proc/{pid}/exe").returncode

    async def bar(self, *nodes):
        fence = RackFence(rack="r01", pool="default", barred=dict.fromkeys(nodes, "why"), lapse_after=900)
        await self.backend().reconcile(fence)


@pytest.fixture
def bench(shared_lab, monkeypatch):
    monkeypatch.setenv("PATH", shared_lab.path())
    yield Bench(shared_lab)
    shared_lab.attempt("scancel", "--user=root")
    shared_lab.clear()


async def test_a_barred_node_runs_the_test_with_all_its_gpus_and_no_users_job(bench, monkeypatch):
    await bench.bar(NODE)
    waiting = bench.lab.sbatch("-w", NODE, user="alice")
    monkeypatch.setenv("NATS_PASSWORD", "secret")
    monkeypatch.setenv("SBATCH_ARRAY_INX", "1-3")

    ran = await bench.run(
        "echo $(hostname) $RACKWARD_NODE $SLURM_GPUS_ON_NODE $NATS_PASSWORD; echo bad >&2; exit 3"
    )

    assert ran == Ran(3, f"{NODE} {NODE} 4\nbad\n")
    assert bench.lab.job(waiting).state == "PENDING"
    assert bench.lab.reservations() == {"rackward_default.barred": {NODE}}


@full
async def test_the_command_keeps_its_words_and_shows_nowhere(bench):
    words = ("a b", "it's", '"$(touch x)"', "`id`;*", "\n#SBATCH -N4\n", "{work}", "é", "hunter2", "")
    assert await bench.run(command=("printf", "%s|", *words)) == Ran(0, "".join(f"{w}|" for w in words))
    assert "hunter2" not in bench.lab.run("scontrol", "show", "job")


@full
async def test_each_end_of_the_command_itself_is_a_result(bench):
    assert (await bench.run(command=("no-such-tool",))).status == 127
    assert (await bench.run("kill -SEGV $$")).status == -11
    long = await bench.run("head -c 5000000 /dev/zero | tr '\\0' x; echo end")
    assert long.output.endswith("xend\n") and MAX_OUTPUT - 100 < len(long.output) <= MAX_OUTPUT


@full
async def test_a_test_is_killed_at_its_timeout_and_a_new_process_finds_the_same(bench):
    test = bench.test(f"echo so far; {STUBBORN}", timeout=2)
    ran = await bench.backend().tester.run(test)
    assert (ran.status, ran.output) == (None, "so far\n")
    await bench.all_gone()
    assert (await bench.backend().tester.run(test)).status is None


@full
async def test_a_group_runs_once_on_its_first_node_and_can_start_steps_on_all(bench):
    nodes = ("r01n02", "r01n03", "r01n04")
    await bench.bar(*nodes)
    ran = await bench.run("hostname; srun bash -c 'echo $(hostname) $RACKWARD_NODES' | sort", nodes=nodes)
    assert ran.output.splitlines() == [NODE, *(f"{node} {','.join(nodes)}" for node in nodes)]


@full
@pytest.mark.parametrize(
    "interference",
    [
        "scancel {job}",
        "scancel --signal=KILL --batch {job}",
        "scancel --signal=TERM --full {job}",
        "scancel --signal=USR1 --full {job}",
        f"scontrol update NodeName={NODE} State=DOWN Reason=power",
    ],
)
async def test_a_test_that_something_else_ends_has_no_result(bench, interference):
    task, job = await bench.started(bench.test(STUBBORN))
    bench.lab.run(*interference.format(job=job).split())
    with pytest.raises(RefusedError, match=f"job {job}"):
        await task


@full
async def test_a_test_that_cannot_start_has_no_result_and_leaves_nothing(bench):
    bench.lab.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=cable")
    with pytest.raises(RefusedError, match=f"did not start in time .*: Slurm has {NODE} DRAIN"):
        await bench.run(start_timeout=1)
    await bench.all_gone()
    with pytest.raises(RefusedError, match=r"sbatch: .*bogus"):
        await bench.backend(test_options=("--bogus",)).tester.run(bench.test())
    await bench.all_gone()


@full
async def test_a_test_stays_out_of_the_sites_reservation(bench):
    where = (f"Nodes={NODE}", "Users=bob", "StartTime=now+60", "Duration=10")
    bench.lab.run("scontrol", "create", "ReservationName=class", *where)
    with pytest.raises(RefusedError, match="the reservation class"):
        await bench.run()


@full
async def test_it_finds_a_partition_that_is_up_and_asks_no_more_time_than_that_has(bench):
    bench.lab.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        assert await bench.run("echo $SLURM_JOB_PARTITION") == Ran(0, "short\n")
        with pytest.raises(RefusedError, match="no partition that is up has r01n04"):
            await bench.run(nodes=("r01n04",))
        checks = await check_setup(bench.options, Settings(mode="enforce", validation=ValidationSettings()))
        found = [check.found for check in checks if check.name == "slurm test jobs"]
        assert "MaxTime ends a test after 1 " in found[0] and found[1].startswith("r01n04: no partition")
    finally:
        bench.lab.run("scontrol", "update", "PartitionName=main", "State=UP")


@full
async def test_output_that_does_not_arrive_is_unread_and_a_folder_that_others_can_write_is_refused(
    bench, tmp_path
):
    unset = await bench.backend(test_output="").tester.run(bench.test("exit 4"))
    assert unset.status == 4 and "test_output" in unset.unread
    unshared = bench.backend(test_output=str(tmp_path)).tester  # Slurm makes the folder on the node
    lost = await unshared.run(bench.test())
    assert lost.status == 0 and "No such file" in lost.unread
    test = bench.test()
    bench.lab.run("mkdir", f"{tmp_path}/{NODE}-{test.id}.out")
    with pytest.raises(RefusedError, match="open its output"):
        await unshared.run(test)
    with pytest.raises(RefusedError, match="nobody else can write"):
        await bench.backend(test_output=str(bench.lab.work)).tester.run(bench.test())


@full
async def test_a_users_job_of_the_same_name_is_no_test(bench):
    test = bench.test(STUBBORN)
    name = f"rackward_default.test-{test.id}"
    passed = bench.lab.sbatch("-J", name, script="true", user="alice")
    running = bench.lab.sbatch("-J", name, "-w", "r01n04", user="alice")
    await bench.until(lambda: bench.lab.job(passed).state == "COMPLETED", "alice's job to end")
    task, job = await bench.started(test)

    assert bench.lab.attempt("sbatch", f"--reservation={name}", "--wrap=true", user="alice").returncode
    assert bench.lab.attempt(
        "scontrol", "update", f"JobId={running}", f"Reservation={name}", user="alice"
    ).returncode
    seen = (await bench.backend().observe()).jobs
    assert running in seen and job not in seen
    task.cancel()
    await bench.backend().tester.end_all_but(())
    assert (bench.lab.job(running).state, bench.lab.job(job).nodes) == ("RUNNING", frozenset())


@full
async def test_a_new_process_finds_a_test_that_runs_or_has_just_ended(bench):
    test = bench.test("echo $$ >>{work}/pid-1; until [ -e {work}/go ]; do sleep 0.1; done; echo done")
    first, _ = await bench.started(test)
    first.cancel()
    await bench.backend().tester.end_all_but({test.id})
    await bench.backend(mode="observe").tester.end_all_but(())
    second = asyncio.create_task(bench.backend().tester.run(test))
    (bench.work / "go").touch()
    assert await second == await bench.backend().tester.run(test) == Ran(0, "done\n")
    assert len(bench.pids()[0].split()) == 1


@full
@pytest.mark.parametrize("in_steps", [False, True])
async def test_a_test_that_ignores_sigterm_is_killed_at_once_and_has_not_failed(bench, in_steps):
    script = STUBBORN.replace("{work}", str(bench.work))
    test = (
        bench.test(command=("srun", "bash", "-c", script), nodes=(NODE, "r01n03"))
        if in_steps
        else bench.test(script)
    )
    task, _ = await bench.started(test)
    task.cancel()
    await bench.backend().tester.end_all_but(())
    await bench.all_gone()
    with pytest.raises(RefusedError):
        await bench.backend().tester.run(test)


@full
async def test_a_release_removes_tests_and_lets_none_start(bench):
    task, _ = await bench.started(bench.test(STUBBORN))
    task.cancel()
    assert [mark.text for mark in await list_marks(bench.options) if ".test-" in mark.text]
    await bench.backend().release("default", return_nodes=False)
    await bench.all_gone()
    with pytest.raises(RefusedError, match="is released"):
        await bench.run()


@full
async def test_a_test_outlasts_the_lapse_only_while_rackward_lives(bench):
    assert await bench.backend(lapse=4).tester.run(bench.test("sleep 36")) == Ran(0)
    task, _ = await bench.started(test := bench.test(STUBBORN), bench.backend(lapse=4))
    task.cancel()
    # Slurm looks for jobs in reservations that have ended every 30 s.
    await asyncio.to_thread(bench.lab.wait, lambda: not bench.lab.run("squeue", "-h"), "its end", 90)
    assert not bench.lab.reserved()
    with pytest.raises(RefusedError, match="TIMEOUT"):
        await bench.backend().tester.run(test)


@full
async def test_a_barred_node_that_an_administrator_resumes_takes_no_job(bench):
    bench.lab.run("scontrol", "update", f"NodeName={NODE}", "State=DOWN", "Reason=power")
    await bench.bar(NODE)
    waiting = bench.lab.sbatch("-w", NODE, user="alice")
    bench.lab.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")
    assert await bench.run() == Ran(0)
    bench.lab.running(bench.lab.sbatch(user="bob"))
    assert bench.lab.job(waiting).state == "PENDING"


@full
async def test_doctor_tries_the_partitions_and_the_folder(bench):
    async def problems(**options):
        settings = Settings(mode="enforce", validation=ValidationSettings())
        checks = await check_setup(replace(bench.options, **options), settings)
        ours = {check.name: check.result for check in checks if check.name.startswith("slurm test")}
        return ours["slurm test jobs"], ours["slurm test output"]

    assert await problems() == ("ok", "ok")
    assert await problems(test_output="", test_options=("--constraint=none",)) == ("warning", "warning")
    assert await problems(test_output=str(bench.work / "missing")) == ("ok", "failed")
    assert not bench.lab.run("squeue", "-h")
    await bench.bar(*bench.lab.racks["r01"])
    assert await problems() == ("ok", "ok")
    assert await problems(test_options=("--constraint=none",)) == ("warning", "ok")
    bench.lab.run("scontrol", "update", "PartitionName=main", "AllowGroups=nogroup", "DisableRootJobs=YES")
    try:
        assert await problems() == ("warning", "ok")
    finally:
        bench.lab.run("scontrol", "update", "PartitionName=main", "AllowGroups=ALL", "DisableRootJobs=NO")


@full
async def test_a_node_that_an_ended_test_does_not_leave_is_named_and_gets_a_signal(bench, monkeypatch):
    async def signals():
        facts = reports.Reporter({}, False).full_report(Cluster(), await bench.backend().observe())
        return [(f.node, f.severity) for f in facts if getattr(f, "signal", "") == "slurm:completing"]

    group = ("r01n01", NODE)
    task, _ = await bench.started(bench.test(STUBBORN))
    task.cancel()
    bench.lab.freeze(NODE)
    try:
        await bench.backend().tester.end_all_but(())
        with pytest.raises(
            RefusedError, match=rf"did not start in time \(.+\): Slurm has {NODE} .*COMPLETING"
        ):
            await bench.run(nodes=group, start_timeout=1)
        assert await signals() == []
        monkeypatch.setattr(reports, "STUCK_AFTER", 0.0)
        assert await signals() == [(NODE, "watch")]
    finally:
        bench.lab.revive(NODE)
    await bench.all_gone()
    assert await signals() == []


@full
async def test_a_test_gives_way_when_its_node_is_held_for_a_job(bench):
    task, _ = await bench.started(bench.test(STUBBORN))
    job = bench.lab.sbatch("-N4", "--exclusive", user="alice")
    held = dict.fromkeys(bench.lab.racks["r01"], f"{job}#1")
    await bench.backend().reconcile(RackFence(rack="r01", pool="default", held=held, lapse_after=900))
    with pytest.raises(RefusedError, match="CANCELLED"):
        await task
    assert list(bench.lab.reservations()) == [f"rackward_default.job-{job}"]


@full
async def test_slurms_own_user_can_test_a_node_whose_partition_refuses_root(monkeypatch):
    own = "StateSaveLocation=/tmp/state\nSlurmctldLogFile=/tmp/ctl.log\nSlurmctldPidFile=/tmp/ctl.pid"
    with slurm_lab(racks=1, conf=f"{CONF}\n{own}\nSlurmUser=alice\nDisableRootJobs=YES", rack_size=4) as lab:
        bench, uid = Bench(lab), lab.uids["alice"]
        os.chown(bench.options.test_output, uid, uid)
        monkeypatch.setenv("PATH", lab.path("alice"))
        monkeypatch.setattr(os, "geteuid", lambda: uid)
        await bench.bar(NODE)
        assert await bench.run("id -un") == Ran(0, "alice\n")
