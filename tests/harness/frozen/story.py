"""A log with every event type, as the real controllers write it on a small emulated fleet."""

from hashlib import sha256
from unittest.mock import patch

from msgspec.structs import replace

from rackward.adapters.emulated.memos import Played
from rackward.events import facts as f
from rackward.events.commit import Commit, Restored, decode, encode
from rackward.events.jobs import RoleSpec, Terms
from rackward.events.message import Message
from rackward.events.progress import Culprit, Evidence, StepAt
from rackward.events.reasons import because
from rackward.events.settings import Rule, Settings, ValidationSettings, WorkloadClass
from rackward.events.subjects import decision_subject, fact_subject, restore_subject
from rackward.runtime.log.high_water import pause_everything
from rackward.runtime.log.snapshots import Snapshot
from rackward.state.snapshot import FOLD_VERSION, dump
from support.scenario import Scenario, job_spec, pool, span

CLUSTER = "default"

_START = 1_767_225_600.25  # 2026-01-01
_TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
_RACKS = {"rack_size": 6, "max_slice": 4, "spares": 2, "protect_from": 4}


class Story(Scenario):
    """Each commit becomes a message, and what is folded is that message, decoded."""

    def __init__(self):
        self.messages, self.entries, self.snapshot = [], [], None
        self.restoring, self.offset, self.trace = True, 0.0, ""
        settings = Settings(
            pools={"lab": pool("d", mode="observe", **_RACKS)},
            classes=(WorkloadClass(name="wide", slice=4, from_nodes=64),),
            rules=(Rule(match={"account": ("ml",)}, slice=4, priority=2, restart_safe=True),),
        )
        with patch("support.scenario.START", _START):
            super().__init__(
                {"a": 6, "b": 6, "d": 5},
                switches={"a": "s1"},
                settings=settings,
                incident_size=3,
                remediation="rackward",
                max_remedies=1,
                **_RACKS,
            )

    def _fold(self, cluster, entry):
        commit = replace(entry.commit, id=sha256(b"%d" % entry.seq).hexdigest()[:16], trace=self.trace)
        if self.restoring:
            subject, commit = restore_subject(CLUSTER), replace(commit, restored=Restored(entry.at))
        elif commit.by == "agent":
            subject, commit = fact_subject(CLUSTER, "agent", commit.events[0].node), replace(commit, seen=0)
        else:
            subject = fact_subject(CLUSTER, "cli" if commit.by == "operator" else commit.by)
            commit = replace(commit, offset=self.offset)
        subject = decision_subject(CLUSTER) if entry.decision else subject
        return self._store(cluster, subject, encode(commit), entry.at)

    def _store(self, cluster, subject, data, at):
        self.messages.append(Message(cluster.seq + 1, round(at - self.offset, 6), subject, data))
        self.entries.append(decode(self.messages[-1], cluster.time, cluster.ledger.offset))
        return super()._fold(cluster, self.entries[-1])

    def raw(self, subject, data):
        self._store(self.cluster, subject, data, self.world.now)

    def ask(self, job, nodes, racks="", **spec):
        asked = job_spec(name=job.partition("#")[0], nodes=nodes, **spec)
        self.tell(f.JobSubmitted(job, asked, Terms(racks=tuple(racks.split()) or None)))

    def agent(self, *facts):
        self.tell(*facts, by="agent")

    def backend(self, *facts):
        self.tell(*facts, by="emulated")

    def save(self):
        ledger = self.cluster.ledger
        self.snapshot = Snapshot(ledger.seq, ledger.commit_id, FOLD_VERSION, dump(self.cluster))


def told() -> Story:
    story = Story()
    for chapter in (
        _restore,
        _repairs,
        _reserve,
        _spares,
        _agents,
        _queue,
        _deadlines,
        _hang,
        _resize,
        _trust,
        _host,
        _outage,
    ):
        chapter(story)
    return story


def _restore(s):
    spec = job_spec(
        name="llm",
        nodes=4,
        slice=4,
        workload_class="wide",
        spread=True,
        pool="default",
        priority=5,
        restart_safe=True,
        interactive=True,
        labels={"team": "Zoë"},
        signal="USR1",
        checkpoint_time=20.0,
        confirms=True,
        time_limit=864_000.0,
        duration=432_000.0,
        checkpoint_interval=60.0,
    )
    submitted = f.JobSubmitted("llm#1", spec, Terms(excluded=("d01",)), note='the "big" run ✓')
    s.tell(submitted, Played(1, _START).memo("demo"))
    skipped = Restored(s.world.now, "JSON is malformed", b"\xff{")
    s.raw(restore_subject(CLUSTER), encode(Commit(1, "", (), restored=skipped)))
    s.restoring = False
    s.wait(100.000123)
    why = because("restored", who="ada", seq=s.cluster.seq, at="2026-01-01T00:00:00Z")
    s.world.decide("restore", pause_everything(s.cluster, why))
    s.tell(f.ResumeRequested(note="checked"))


def _repairs(s):
    """A crash and a swap, then a reclaim that fails, and so a slice move."""
    s.ask("eval#2", 1, "a", restart_safe=True)
    s.crash("llm#1")
    s.trace = _TRACE
    s.tell(f.VerdictRequested("a01", "fail", note="smoke"))
    s.trace = ""
    s.host.refusing["eval#2"] = "it cannot be killed"
    s.fail("a02")
    s.wait(400)
    s.host.refusing.clear()
    s.bring_back("a01", "a02", "zz")
    s.tell(f.CancelRequested("eval#2", note="done"), f.CancelRequested("llm#1"))


def _reserve(s):
    s.set_policy(reserve_racks=1)
    s.set_policy(reserve_racks=0)


def _spares(s):
    """They give way to a job that the host places."""
    s.ask("left#16", 4, "a")
    s.ask("right#17", 4, "b")
    s.hosted("urgent#18", 2, priority=1)
    s.finish("urgent#18")
    s.cancel("left#16", "right#17")


def _agents(s):
    s.agent(f.NodeBooted("a06", "boot-1", 9000.0), f.NodeChecked("a06", "agent"))
    s.agent(f.SignalRaised("a06", "agent:xid-79", "fatal", "GPU 0 fell off the bus", latched=True))
    order = s.cluster.nodes["a06"].remedy.order
    s.tell(f.RemedyStarted("a06", order, "p1"), by="remedy")
    s.tell(f.RemedyFinished("a06", order, True, "exit status 0"), by="remedy")
    s.agent(f.NodeChecked("a06", "agent"))
    s.backend(*(f.CliqueSeen(node, "B.1") for node in ("a05", *span("b", 1, 6))))
    s.backend(*(f.CliqueSeen(node, "A.1") for node in span("a", 1, 6)))
    s.backend(f.NodeSeen("x.1", "d", "s2", rough=True), f.PlaceSeen("x.1", "block-7", ("s2", "s0")))
    s.agent(f.SignalRaised("x.1", "agent:nvlink", "flaky", link=True))
    s.agent(f.SignalCleared("x.1", "agent:nvlink"), f.SignalRaised("x.1", "agent:driver", "silent"))
    s.backend(f.NodeGone("x.1"))


def _queue(s):
    """A hold and a defrag. The snapshot is taken in their midst, with a request not yet answered."""
    s.offset = 3600.0
    s.ask("odd#3", 5, slice=4)
    s.ask("fixed#4", 3, "a")
    s.ask("tune#5", 3, "b", restart_safe=True, checkpoint_time=900.0)
    s.set_terms("tune#5", Terms())
    s.ask("moe#6", 4)
    s.ask("next#7", 4)
    s.hosted("lab#8", span("d", 1, 4), pool="lab", labels={"account": "ml"})
    s.break_nodes("d01")
    s.backend(f.SignalRaised("d05", "emulated:retirement", "drain", due=s.world.now + 864_000))
    s.tell(f.MaintenanceRequested("d", s.world.now + 1500, note="firmware"))
    s.wait(700)
    s.world.report("operator", [f.VerdictRequested("d05", "drain")])
    s.save()
    s.raw(fact_subject(CLUSTER, "script"), b'{"v":1,"id":"x","events":[{"type":"node_seen"}]}')
    s.raw(decision_subject(CLUSTER), b'{"stream":"rackward-default","seq":7}')
    s.raw(fact_subject(CLUSTER, "script"), encode(Commit(1, "nothing", ())))
    s.wait(900)
    s.tell(f.RackResumeRequested("d", note="flashed"))
    s.cancel("next#7", "fixed#4", "tune#5")


def _deadlines(s):
    """A node that does not start a job, and later one that does not start a rank of it again."""
    s.host.refusing_nodes = {*span("a", 1, 6), *span("b", 1, 6)}
    s.submit("serve#15", 3, roles=(RoleSpec("lead", 1), RoleSpec("work", 2)))
    s.cancel("serve#15")
    s.tell(f.JobSubmitted("picky#14", job_spec(name="picky", nodes=2), Terms(priority=3, awaits_nodes=True)))
    s.host.refusing_nodes = {s.cluster.jobs["picky#14"].nodes[0]}
    s.wait(300)
    s.host.refusing_nodes = set()
    s.host_says("picky#14", not_running="starting", why_not_running="it pulls", ends_at=s.world.now + 900)
    s.evict("picky#14", s.nodes("picky#14")[1])
    s.host_says("picky#14", not_running="", restriction="a selector", protection="a budget")
    s.wait(300)
    s.cancel("picky#14")


def _hang(s):
    """A rank that holds up the others is replaced, and then the job's output cannot be read."""
    s.ask("stuck#19", 1, restart_safe=True, progress=True, hang_after=90.0)
    s.wait(60)
    s.backend(
        f.ProgressSeen("stuck#19", StepAt(60, 0.5), StepAt(1, 59.5), 1.0, StepAt(50, 10.0), 2.0, 2.0, 25.0)
    )
    s.wait(90)
    s.backend(f.JobStalled("stuck#19", 0.0, "saving"))
    evidence = Evidence(Culprit(0, s.nodes("stuck#19")[0], "stopped", hard=True), "/home/ada/stuck.hang")
    s.backend(f.JobStalled("stuck#19", 0.0, "saving", "hang_after", evidence))
    s.wait(10)
    s.backend(f.JobStalled("stuck#19", 5.0, evidence=Evidence(), mended=True))
    s.backend(f.WatchEnded("stuck#19", "its output cannot be read"))
    s.cancel("stuck#19")


def _resize(s):
    """A job starts small, and grows."""
    s.ask("first#20", 3, "a")
    asked = job_spec(name="elastic", nodes=4, slice=2, min_nodes=2)
    s.tell(f.JobSubmitted("elastic#21", asked, Terms(racks=("a",), carries_on=True)))
    s.cancel("first#20")
    s.wait(600)
    s.host_says("elastic#21", carries_on=True, fixed_size="it is a StatefulSet")
    s.cancel("elastic#21")


def _trust(s):
    """A quarantine, a failed switch, a rack's test, and a test that breaks and is mended."""

    def answer(result):
        while tests := s.cluster.ledger.tests:
            s.tell(f.ValidationFinished(next(iter(tests)), result, "232 GB/s", 232.0), by="validation")

    settings = s.cluster.settings
    s.backend(*(f.NodeSeen(node, "e") for node in span("e", 1, 6)))
    validation = ValidationSettings(timeout=600, max_at_once=1, spares_every=0, tests_racks=True)
    s.apply(replace(settings, validation=validation, policy=replace(settings.policy, quarantine_faults=2)))
    for _ in range(2):
        s.fail("e01")
        s.tell(f.VerdictRequested("e01", "return", repaired=True))
        answer("passed")
        s.wait(8 * 86_400)
    s.tell(f.VerdictRequested("e01", "return", untested=True))
    for node in span("e", 1, 4):
        s.agent(f.SignalRaised(node, "agent:port-down", "flaky", fabric="network"))
    for node in span("e", 1, 4):
        s.agent(f.SignalCleared(node, "agent:port-down"))
    s.tell(f.MaintenanceRequested("e"))
    s.tell(f.RackResumeRequested("e"))
    answer("passed")
    s.tell(*map(f.ValidationRequested, span("e", 1, 3)))
    answer("failed")
    s.tell(f.ValidationRequested("e04"))
    answer("passed")
    s.apply(settings)
    s.backend(*map(f.NodeGone, span("e", 1, 6)))


def _host(s):
    """A host that refuses, and work that is not Rackward's."""
    s.host.refusing["slow#9"] = "no answer"
    s.ask("slow#9", 1)
    s.wait(300)
    s.cancel("slow#9")
    s.host.refusing.clear()
    s.backend(f.ActionRefused("overlaps a reservation", rack="a"))
    s.host.delay = 10.0
    rack = s.nodes("moe#6")[0][0]
    s.drain(f"{rack}01")
    s.fail(f"{rack}02")
    s.foreign("other#10", [s.cluster.jobs["moe#6"].nodes[1]], partial=True)
    s.wait(60)
    s.host.delay = 0.0
    s.finish("other#10")
    nodes = tuple(span("a" if rack == "b" else "b", 1, 2))
    terms = Terms(
        stoppable=False,
        repair="none",
        standbys=nodes[1:],
        launcher="present",
        requeues=True,
        blocked_by="resources",
    )
    spec = job_spec(name="ssh", nodes=1, kind="hosted", external=True)
    s.tell(
        f.JobSubmitted("ssh#11", spec, terms),
        f.AllocationSeen("ssh#11", 0, 1, nodes[:1]),
        f.RanksLaunched("ssh#11", "p2", 0, "running"),
        by="launch",
    )


def _outage(s):
    """Silence, incidents, the breaker and a release. Jobs are left in several states."""
    s.lose_source()
    s.sync()
    broken = [*span("a", 3, 6), *span("b", 3, 6)]
    s.fail(*broken)
    s.bring_back(*broken)
    s.wait(120)
    s.signal("b06", "fatal", "psu")
    s.tell(f.PauseRequested("default", release=True, return_nodes=True, note="upgrade"))
    s.resume("default")
    settings = s.cluster.settings
    s.tell(f.PolicyRequested(replace(settings, policy=replace(settings.policy, hot_swap=False)), note="try"))
    s.fail(s.nodes("moe#6")[0])
    s.ask("fill#12", 1, "a")
    s.ask("big#13", 4, priority=9)
    s.wait(600)
    s.pause()
    s.tell(f.MaintenanceRequested("d"))
