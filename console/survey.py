"""One pass over a log, which gathers all that the console shows. It can be asked at any point, and go on."""

from rackward.analysis.incidents.timeline import Incidents
from rackward.analysis.measures.log_measures import Measures
from rackward.analysis.node_history import Historian
from rackward.console.job_records import JobRecords
from rackward.console.placements import Placements
from rackward.console.repairs import Repairs
from rackward.console.tape import Tape
from rackward.console.usage import Usage
from rackward.events.commit import Entry
from rackward.state.cluster import Changes, Cluster


class Survey:
    """Fold the whole log through `apply`, from its first entry."""

    def __init__(self) -> None:
        self.tape, self.jobs, self.repairs = Tape(), JobRecords(), Repairs()
        self.incidents, self.historian = Incidents(), Historian(())
        self.usage, self.measures, self.placements = Usage(), Measures(), Placements()
        self.goodput = self.incidents.goodput
        self.goodput.on_end = self.jobs.keep_goodput

    def apply(self, cluster: Cluster, entry: Entry) -> Changes:
        self.usage.reach(cluster, entry.at)
        self.jobs.before(cluster, entry)
        self.repairs.before(cluster, entry)
        self.incidents.before(cluster, entry)
        self.historian.before(cluster, entry)
        changes = self.measures.apply(cluster, entry)
        self.tape.after(cluster, changes)
        self.jobs.after(cluster, entry, changes)
        self.historian.after(cluster, entry)
        self.incidents.after(cluster, entry)
        self.usage.touch(cluster, changes)
        self.placements.touch(cluster, changes)
        return changes
