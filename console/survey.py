"""One pass over a log, which gathers all that the report shows."""

from rackward.analysis.goodput.figures import Total
from rackward.analysis.incidents.incident import Incident
from rackward.analysis.incidents.timeline import Incidents
from rackward.analysis.measures.log_measures import Measures, spread
from rackward.analysis.node_history import Historian, NodeHistory
from rackward.console.history import History
from rackward.console.placements import Placements
from rackward.events.commit import Entry
from rackward.state.cluster import Changes, Cluster


class Survey:
    """Fold the log through `apply`, then call `finish`."""

    def __init__(self) -> None:
        self.history = History()
        self.measures = Measures()
        self.placements = Placements()
        self.goodput = Total()
        self.incidents: list[Incident] = []
        self.recovery = spread(())  # of the incidents, from their start until their jobs ran again
        self.nodes: dict[str, NodeHistory] = {}  # the riskiest first
        self._incidents, self._historian = Incidents(), Historian(())

    def apply(self, cluster: Cluster, entry: Entry) -> Changes:
        self.history.reach(cluster, entry.at)
        self._incidents.before(cluster, entry)
        self._historian.before(cluster, entry)
        changes = self.measures.apply(cluster, entry)
        self._historian.after(cluster, entry)
        self._incidents.after(cluster, entry)
        self.history.touch(cluster, changes)
        self.placements.touch(cluster, changes)
        return changes

    def finish(self, cluster: Cluster, end: float) -> None:
        self.history.finish(cluster, end)
        self.measures.finish(cluster, end)
        self.placements.finish()
        self.incidents = self._incidents.finish(cluster, end)
        self.nodes = self._historian.finish(cluster, end).nodes
        self.goodput = self._incidents.goodput.total(end)
        self.recovery = spread(
            [each.running_at - each.began_at for each in self.incidents if each.running_at is not None],
            [end - each.began_at for each in self.incidents if each.recovery == "under way"],
        )
