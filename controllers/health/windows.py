"""Sets, opens and ends the maintenance windows of racks."""

from rackward.controllers.health.comeback import after_maintenance
from rackward.events import decisions as d
from rackward.events.facts import MaintenanceRequested, RackResumeRequested
from rackward.events.reasons import because
from rackward.placement.outcome import Outcome
from rackward.state.cluster import Cluster
from rackward.state.views import jobs_in


def answer_windows(cluster: Cluster, now: float, outcome: Outcome) -> None:
    answered: set[str] = set()
    for ref, asked in cluster.inbox.items():
        request = asked.request
        if not isinstance(request, MaintenanceRequested | RackResumeRequested):
            continue
        rack, known = request.rack, request.rack in cluster.racks
        if rack in answered or (not known and (cluster.unracked or cluster.ledger.source is None)):
            return  # answers keep log order
        answered.add(rack)
        why = because("operator", who=asked.by, note=request.note)
        if isinstance(request, MaintenanceRequested) and known:
            opens = now if request.opens is None else max(request.opens, now)
            outcome.add(d.MaintenanceSet(rack, opens, cause=ref, reason=why))
        elif isinstance(request, RackResumeRequested) and (
            rack in cluster.windows or rack in cluster.ledger.windows_of_absent_racks
        ):
            outcome.add(
                d.MaintenanceEnded(rack, cause=ref, reason=why), *after_maintenance(cluster, rack, ref)
            )
        else:
            why = because("no_window" if known else "unknown_rack", rack=rack)
            outcome.add(d.RequestDeclined(cause=ref, reason=why))


def open_windows(cluster: Cluster, now: float, outcome: Outcome) -> None:
    for name in sorted(cluster.windows):
        window = cluster.racks[name].window
        if window is not None and not window.open and outcome.due(window.opens, now):
            remaining = tuple(job.id for job in jobs_in(cluster, name))
            outcome.add(d.MaintenanceOpened(name, remaining, cause=window.ref, reason=because("window_due")))
