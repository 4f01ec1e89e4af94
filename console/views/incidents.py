"""The incidents as they stand at one time: the list, each one's page, and those of each job and node."""

from collections.abc import Iterator
from functools import cached_property

from rackward.analysis.incidents.incident import Incident, Step
from rackward.analysis.incidents.post_mortem import (
    METHOD,
    Tariff,
    after,
    fates,
    headline,
    part_of,
    recovery_seconds,
    recovery_text,
)
from rackward.analysis.text import full_stop, host_list, listed, opening
from rackward.console.documents import (
    Command,
    FaultRow,
    HitRow,
    IncidentList,
    IncidentPage,
    IncidentRow,
    Moments,
    Named,
    Repair,
    Some,
    TimelineRow,
)
from rackward.console.repairs import Exchange
from rackward.console.survey import Survey
from rackward.console.views.nodes import actions_for
from rackward.console.views.parts import command
from rackward.events.groups import grouped
from rackward.events.jobs import job_name
from rackward.state.cluster import Cluster

MAX_TIMELINE = 500
_MOST_SIGNALS = 12
# The steps that show a fault on the map, the plainest first.
_SHOWN_BY = (("job_hung", "node_failed"), ("node_drained", "node_suspected"), ("job_stalled",))
_OF_ITS_JOBS = ("running", "job_ended")


class IncidentViews:
    """Good for one state of the cluster."""

    def __init__(self, survey: Survey, cluster: Cluster, tariff: Tariff, now: float) -> None:
        self._survey, self._cluster, self._tariff = survey, cluster, tariff
        self.by_id = {each.id: each for each in survey.incidents.finish(cluster, now)}  # oldest first

    def of_job(self, job: str) -> list[IncidentRow]:
        return [self._row(each) for each in self._by_job.get(job, ())]

    def of_node(self, node: str) -> list[IncidentRow]:
        return [self._row(each) for each in self._by_node.get(node, ())]

    def hangs_of(self, node: str) -> list[IncidentRow]:
        own = self._by_node.get(node, ())
        return [self._row(e) for e in own if e.hang and e.hang.culprit and e.hang.culprit.node == node]

    @cached_property
    def _by_job(self) -> dict[str, list[Incident]]:
        return grouped((job, each) for each in self.by_id.values() for job in {hit.job for hit in each.jobs})

    @cached_property
    def _by_node(self) -> dict[str, list[Incident]]:
        return grouped((node, each) for each in self.by_id.values() for node in each.nodes)

    def listing(self) -> IncidentList:
        every, hours = self.by_id.values(), self._tariff.gpu_hours
        worst = sorted(every, key=lambda each: (-each.lost_node_hours, -each.down_node_hours))
        return IncidentList(
            rows=[self._row(each) for each in worst],
            lost_gpu_hours=hours(sum(each.lost_node_hours for each in every)),
            down_gpu_hours=hours(sum(each.down_node_hours for each in every)),
            method=METHOD,
        )

    def _row(self, incident: Incident) -> IncidentRow:
        return IncidentRow(
            id=incident.id,
            kind=incident.kind,
            headline=headline(incident),
            reason=incident.reason,
            rack=incident.rack,
            hosts=host_list(sorted(incident.nodes)),
            began_at=incident.began_at,
            over_at=_over_at(incident),
            jobs=[Named(job, job_name(job)) for job in dict.fromkeys(hit.job for hit in incident.jobs)],
            fates=fates(incident.jobs),
            recovery=recovery_text(incident),
            recovery_seconds=recovery_seconds(incident),
            longest_down_seconds=round(max((hit.down_seconds for hit in incident.jobs), default=0.0), 6),
            lost_gpu_hours=self._tariff.gpu_hours(incident.lost_node_hours),
            down_gpu_hours=self._tariff.gpu_hours(incident.down_node_hours),
        )

    def page(self, incident: Incident) -> IncidentPage:
        exchanges, tariff = self._survey.repairs.by_event, self._tariff
        hurt = {hit.job for hit in incident.jobs if hit.role == "repaired"}
        done = [(step, each) for step in incident.timeline if (each := exchanges.get((step.seq, step.index)))]
        done = _done_for(incident, hurt, done)
        own = [(step, each) for step, each in done if each.job in hurt]
        kinds = list(dict.fromkeys(each.kind for _, each in own))
        # A restart or a new placement goes with other repairs, and is named only if there was nothing else.
        named = [kind for kind in kinds if kind not in ("restart", "placement")] or kinds
        moments = self._moments(incident, [step for step, _ in own])
        racks = incident.racks or self._racks_of(hurt, moments.before.seq)
        return IncidentPage(
            summary=self._row(incident),
            moments=moments,
            racks=list(dict.fromkeys([*racks, *(rack for _, each in own for rack in each.racks)])),
            failed=incident.nodes,
            replacements=list(dict.fromkeys(node for _, each in own for node in each.new)),
            repair=listed(named, len(named)),
            repairs=[Repair(e.kind, e.job, step.seq, step.at, e.old, e.new, step.text) for step, e in done],
            faults=[
                FaultRow(f.node, f.rack, f.reason, f.signal_at, f.verdict_at, f.returned_at, f.quarantined)
                for f in incident.faults
            ],
            jobs=[
                HitRow(
                    id=hit.job,
                    name=job_name(hit.job),
                    part=part_of(incident, hit),
                    nodes=hit.nodes,
                    outcome=hit.outcome,
                    interrupted=hit.interrupted,
                    down_seconds=round(hit.down_seconds, 6),
                    redone_seconds=hit.redone_seconds,
                    lost_gpu_hours=tariff.gpu_hours(hit.lost_node_hours),
                    loss=tariff.loss([hit]),
                )
                for hit in incident.jobs
            ],
            timeline=Some(
                [
                    TimelineRow(step.seq, step.at, after(incident, step.at), step.type, step.text)
                    for step in incident.timeline[:MAX_TIMELINE]
                ],
                max(len(incident.timeline) - MAX_TIMELINE, 0),
            ),
            evidence=list(_evidence(incident)),
            loss=tariff.loss(incident.jobs),
            commands=list(self._commands(incident)),
        )

    def _racks_of(self, jobs: set[str], seq: int) -> list[str]:
        """Where the jobs were at that commit, for a hang that no node is blamed for."""
        turns = ([t for t in self._survey.jobs.by_id[job].turns if t.seq <= seq][-1:] for job in sorted(jobs))
        return [rack for own in turns for turn in own for rack, _ in turn.places if rack]

    def _moments(self, incident: Incident, repairs: list[Step]) -> Moments:
        tape, steps = self._survey.tape, incident.timeline
        opened = int(incident.id.partition(".")[0])
        began = min([opened, *(step.seq for step in steps)])
        shown = next(filter(None, ([s for s in steps if s.type in types] for types in _SHOWN_BY)), [])
        # Of many nodes, the moment at which all are out.
        last_verdict = max((fault.verdict_at or 0.0 for fault in incident.faults), default=0.0)
        many = [step for step in shown if step.at <= last_verdict] if len(incident.faults) > 1 else []
        at = many[-1].seq if many else shown[0].seq if shown else opened
        if incident.recovery == "unhit" or (incident.recovery == "ran on" and not repairs):
            settled, ends = _over_at(incident) is not None, steps
        else:
            settled = incident.recovery != "under way"
            ends = [*repairs, *(step for step in steps if step.type in _OF_ITS_JOBS)]
            if incident.running_at is not None:  # a job that gave way may wait for much longer
                ends = [step for step in ends if step.at <= incident.running_at]
        end = max([at, *(step.seq for step in ends)]) if settled else tape.end.seq
        return Moments(tape.mark(began - 1), tape.mark(at), tape.mark(end), settled)

    def _commands(self, incident: Incident) -> Iterator[Command]:
        out = sorted({fault.node for fault in incident.faults if fault.returned_at is None})
        yield from actions_for([self._cluster.nodes[name] for name in out])
        yield command("Write its post-mortem", "incidents --markdown", incident.id)


def _done_for(
    incident: Incident, hurt: set[str], done: list[tuple[Step, Exchange]]
) -> list[tuple[Step, Exchange]]:
    """A job that is down for several faults has the repairs of them all in the timeline of each."""
    nodes = set(incident.nodes)

    def replaces(each: Exchange) -> bool:
        return each.job in hurt and bool(each.old)

    own = [(step, each) for step, each in done if not (replaces(each) and nodes.isdisjoint(each.old))]
    if not nodes or len(own) == len(done):
        return done
    # If nothing has replaced its nodes, the restarts and the jobs that gave way were for the others too.
    return own if incident.hang or any(replaces(each) for _, each in own) else []


def _over_at(incident: Incident) -> float | None:
    if incident.faults:
        return incident.returned_at
    if incident.recovery == "under way":
        return None
    return incident.running_at or max([incident.began_at, *(step.at for step in incident.timeline)])


def _evidence(incident: Incident) -> Iterator[str]:
    signs = ("signal_raised", "verdict_requested", "job_stalled", "switch_blamed", "validation_finished")
    said = list(dict.fromkeys(step.text for step in incident.timeline if step.type in signs))
    yield from (full_stop(opening(text)) for text in said[:_MOST_SIGNALS] or [incident.reason] if text)
    if len(said) > _MOST_SIGNALS:
        yield f"The timeline has {len(said) - _MOST_SIGNALS:,} more like these."
    if (hang := incident.hang) and hang.culprit:
        yield f"The other ranks waited, because {hang.culprit.text}."
    if hang and hang.evidence:
        yield f"The stacks and output are kept in {hang.evidence}"
