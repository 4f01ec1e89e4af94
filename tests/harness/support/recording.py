"""Scenarios that keep their log, for tests of what reads it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rackward.analysis.incidents.incident import Incident
from rackward.analysis.incidents.timeline import Incidents
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event, encode
from rackward.events.jobs import JobSpec, Terms
from rackward.events.progress import Culprit, Evidence, StepAt
from rackward.events.reasons import because
from rackward.events.settings import Settings
from rackward.events.subjects import fact_subject
from rackward.files.export import ExportWriter, export_lines
from rackward.files.output import export_file
from rackward.state.cluster import Changes, Cluster
from rackward.state.fold.entries import fold
from support.scenario import Scenario


class Recording(Scenario):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.entries: list[Entry] = []
        super().__init__(*arguments, **options)

    def _fold(self, cluster: Cluster, entry: Entry) -> Changes:
        self.entries.append(entry)
        return super()._fold(cluster, entry)


def incidents(fleet: Recording) -> list[Incident]:
    tracker, cluster = Incidents(), Cluster()
    for entry in fleet.entries:
        tracker.before(cluster, entry)
        fold(cluster, entry)
        tracker.after(cluster, entry)
    return tracker.finish(cluster, fleet.world.now)


def eventful() -> Recording:
    """A swap and a reclaim in rack a, then a slice move to rack c, then a defrag of rack d."""
    fleet = Recording("a b c d")
    fleet.submit("llm", 32)
    fleet.running("tune", 4, "d", restart_safe=True)
    fleet.fail("a03")
    fleet.running("eval", 1, "a", restart_safe=True)
    fleet.fail("a07")
    fleet.wait(60)
    fleet.fail("a09")
    fleet.submit("moe", 16, priority=5)
    fleet.wait(300)
    fleet.cancel("eval")
    return fleet


def exported(path: Path, entries: Iterable[Entry]) -> Path:
    with export_file(path) as file:
        writer = ExportWriter(file)
        for entry in entries:
            writer.add(entry)
        writer.end()
    return path


def unchecked(path: Path, entries: Iterable[Entry]) -> Path:
    """As the first release exported them, and as `tail --json` prints them: with no checksums."""
    path.write_text("".join(f"{line}\n" for entry in entries for line in export_lines(entry)))
    return path


async def store(stream, entries):
    decided = 0
    for entry in entries:
        data, commit = encode(entry.commit), entry.commit
        if entry.decision:
            decided = await stream.append_decision(data, commit.id, decided)
        else:
            await stream.append_fact(fact_subject(stream.cluster, "test"), data, commit.id)
    return decided


def one_of_each(text: str = "x") -> list[Event]:
    """An event of every type, with `text` wherever one has free text."""
    why: Any = {"cause": "1.0", "reason": because("operator", who=text, note=text)}
    job, moves = f"{text}#1", (d.Move("swap", f"{text}#1", 0, (text,)),)
    return [
        f.NodeSeen(text, text, text),
        f.NodeGone(text),
        f.SignalRaised(text, text, "flaky", text),
        f.SignalCleared(text, text),
        f.NodeBooted(text, text, 40.0),
        f.PlaceSeen(text, text, (text,)),
        f.RanksLaunched(job, text, 1, "running"),
        f.ProgressSeen(job, StepAt(2, 0.5), saved=StepAt(1, 1.0)),
        f.JobStalled(job, 90.0, "saving", "learned", Evidence(Culprit(0, text, "behind"), text)),
        f.WatchEnded(job, text),
        d.JobHung(job, "learned", Culprit(0, text, "behind"), blame="rank", kept_in=text, **why),
        f.NodeChecked(text, text),
        f.CliqueSeen(text, text),
        f.RemedyStarted(text, "1.0", text),
        f.RemedyFinished(text, "1.0", False, text),
        f.ValidationRequested(text),
        f.ValidationFinished(text, "failed", text),
        d.ValidationQueued(text, **why),
        d.ValidationOrdered(text, (text,), "proving", **why),
        d.ValidationEnded(text, (text,), "passed", **why),
        d.RackTested(text, (text,), False, **why),
        d.ValidationBreakerTripped(text, (text,), **why),
        d.ValidationBreakerReset(text, **why),
        d.SwitchBlamed("network", (text,), **why),
        f.MaintenanceRequested(text, 60.0),
        f.RackResumeRequested(text),
        d.NodeFlagged(text, text, **why),
        d.SignalDropped(text, text, "1.0", **why),
        d.MaintenanceSet(text, 60.0, **why),
        d.MaintenanceOpened(text, (job,), **why),
        *(kind(text, **why) for kind in (d.RemedyOrdered, d.RemedyAbandoned, d.MaintenanceEnded)),
        f.SourceSynced(text),
        f.SourceLost(text, text),
        f.JobSubmitted(job, JobSpec(name=text, nodes=2, labels={text: text}), note=text),
        f.JobChanged(job, 1, Terms(racks=(text,), standbys=(text,), blocked_by=text)),
        f.AllocationSeen(job, 1, 1, (text, None), {"done": 1.5}),
        f.JobStopped(job, 1, 2),
        f.JobExited(job, 1, 3, "failed"),
        f.ActionRefused(text, job),
        f.BackendReleased(text),
        f.BackendResumed(text),
        f.MemoKept(text, {"steps": 1.0, "times": (0.5,)}),
        f.CancelRequested(job, note=text),
        f.VerdictRequested(text, "drain"),
        f.PauseRequested(text, True),
        f.ResumeRequested(),
        f.PolicyRequested(Settings()),
        d.PolicySet(Settings(), **why),
        d.Paused((text,), True, **why),
        d.Resumed((text,), **why),
        d.RequestDeclined(**why),
        d.NodeRacked(text, text, **why),
        *(kind(text, **why) for kind in (d.NodeRemoved, *d.Verdict.__subclasses__())),
        *(kind(**why) for kind in (d.SilenceNoticed, d.SilenceEnded)),
        *(
            kind(text, **why)
            for kind in (d.IncidentOpened, d.IncidentClosed, d.BreakerTripped, d.BreakerReset)
        ),
        *(kind(job, **why) for kind in (d.JobRejected, d.JobRequeued, d.JobRestarted)),
        *(kind(job, (text,), **why) for kind in (d.JobPlaced, d.JobAdopted)),
        *(kind(text, "defrag", job, **why) for kind in (d.PlanCompleted, d.PlanAbandoned)),
        d.JobAdmitted(job, text, "hosted", 1, **why),
        d.JobEnded(job, "failed", **why),
        d.PlacementWithdrawn(job, 60.0, **why),
        d.NodesHeld(job, text, {text: 2}, {text: 1}, **why),
        d.HoldReleased(job, text, **why),
        d.SparesOpened(job, text, (text,), **why),
        d.ReserveSet(text, (text,), **why),
        d.RankLost(job, 0, text, **why),
        d.NodeSwapped(job, 0, text, text, text, **why),
        d.SliceMoved(job, 0, (text,), text, text, **why),
        d.JobResized(job, 2, (text,), **why),
        d.JobDegraded(job, (0, 1), **why),
        d.PlanStarted(text, "reclaim", job, moves, (job,), (job,), **why),
        d.StopOrdered(job, text, 30.0, **why),
        d.ActionAdvised(job, "swap", (text,), moves, (job,), **why),
    ]
