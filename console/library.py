"""The console's documents by path, as JSON. Call it between entries: it leaves the fold as it was."""

import re
from collections.abc import Collection, Iterator
from urllib.parse import quote, unquote

from rackward.analysis.goodput.document import share_of
from rackward.analysis.incidents.post_mortem import Tariff, gpus_per_node, headline
from rackward.analysis.text import plain
from rackward.console.aim import Aim
from rackward.console.documents import Changes, IncidentPage, JobPage, Names, NodePage, Now
from rackward.console.encoding import encode
from rackward.console.survey import Survey
from rackward.console.views.incidents import IncidentViews
from rackward.console.views.jobs import job_page
from rackward.console.views.nodes import node_page
from rackward.console.views.present import needs, pool_rows, queue_and_running
from rackward.console.views.trends import trends
from rackward.state.cluster import Cluster
from rackward.state.views import host_name, job_state

# While no commit comes, the incidents that are under way are added up again only this often.
_INCIDENTS_GOOD_FOR = 1.0


class Library:
    """`cluster` is the one that `survey` folds. The time is never taken to be before its last commit."""

    def __init__(
        self, survey: Survey, cluster: Cluster, source: str, live: bool = False, damage: str = ""
    ) -> None:
        self._survey, self._cluster = survey, cluster
        self._source, self._live = source, live
        self.aim = Aim()
        self.damage = damage  # why the log ends early
        self.reading: float | None = None  # how much of the log has been read, until all has
        self.unreachable = ""  # why the log is out of reach
        self._incidents: tuple[int, float, Tariff, IncidentViews] | None = None

    def get(self, path: str, now: float) -> bytes | None:
        """None if there is no such document. The id in `path` is percent-encoded. A job's name will do."""
        now = max(now, self._cluster.time)
        kind, slash, name = path.partition("/")
        if kind in ("tape", "times") and slash:
            tape = self._survey.tape
            newest, part = (tape.newest, tape.chunk) if kind == "tape" else (tape.newest_times, tape.times)
            return part(int(name)) if re.fullmatch(r"[0-9]{1,9}", name) and int(name) <= newest else None
        document = self._page(kind, unquote(name), now) if slash else self._overview(kind, now)
        if isinstance(document, JobPage | NodePage | IncidentPage):
            document.commands = self.aim.commands(document.commands)
        if isinstance(document, JobPage | NodePage):
            document.would_change = list(map(self.aim.text, document.would_change))
        return None if document is None else encode(document)

    def paths(self) -> Iterator[str]:
        """Of every document, with ids as JavaScript's `encodeURIComponent` writes them."""
        yield from ("now", "tape", "names", "incidents", "trends")
        yield from (f"tape/{number}" for number in range(self._survey.tape.newest + 1))
        yield from (f"times/{number}" for number in range(self._survey.tape.newest_times + 1))
        incidents = self._incidents_at(self._cluster.time)[1].by_id
        for kind, names in (
            ("incident", incidents),
            ("job", self._survey.jobs.by_id),
            ("node", self._cluster.nodes),
        ):
            yield from (f"{kind}/" + quote(plain(name), safe="!*'()") for name in names)

    def changes(self, after: int, now: float) -> bytes:
        frames = self._survey.tape.frames_after(after)
        return encode(Changes(frames is None, frames or [], self._now(max(now, self._cluster.time))))

    def _overview(self, name: str, now: float) -> object | None:
        match name:
            case "now":
                return self._now(now)
            case "tape":
                return self._survey.tape.index()
            case "names":
                return self._names(now)
            case "incidents":
                return self._incidents_at(now)[1].listing()
            case "trends":
                tariff, incidents = self._incidents_at(now)
                return trends(self._survey, self._cluster, incidents.by_id.values(), tariff, now)
        return None

    def _page(self, kind: str, name: str, now: float) -> object | None:
        survey, cluster = self._survey, self._cluster
        if kind == "job" and (record := survey.jobs.find(_key(name, survey.jobs.by_id))):
            tariff, incidents = self._incidents_at(now)
            return job_page(survey, cluster, record, incidents.of_job(record.job.id), tariff, now)
        if kind == "node" and (name := _key(name, cluster.nodes)) in cluster.nodes:
            incidents = self._incidents_at(now)[1]
            own, hangs = incidents.of_node(name), incidents.hangs_of(name)
            return node_page(survey, cluster, cluster.nodes[name], own, hangs, now)
        if kind == "incident" and name in (incidents := self._incidents_at(now)[1]).by_id:
            return incidents.page(incidents.by_id[name])
        return None

    def _incidents_at(self, now: float) -> tuple[Tariff, IncidentViews]:
        cluster, known = self._cluster, self._incidents
        if not (known and known[0] == cluster.seq and 0 <= now - known[1] < _INCIDENTS_GOOD_FOR):
            tariff = Tariff(gpus_per_node(cluster), None)
            known = self._incidents = (
                cluster.seq,
                now,
                tariff,
                IncidentViews(self._survey, cluster, tariff, now),
            )
        return known[2], known[3]

    def _now(self, now: float) -> Now:
        survey, cluster = self._survey, self._cluster
        goodput, (queue, running) = survey.goodput.total(now), queue_and_running(cluster)
        attention, acute = needs(cluster, now)
        attention.rows = list(map(self.aim.need, attention.rows))
        return Now(
            cluster=host_name(cluster),
            source=self._source,
            live=self._live,
            seq=cluster.seq,
            at=now,
            first_at=survey.tape.mark(min(cluster.seq, 1)).at,
            chunk=survey.tape.newest,
            damage=self.damage,
            reading=self.reading,
            gpus_per_node=gpus_per_node(cluster),
            goodput=share_of(goodput.measured),
            unmeasured_goodput=share_of(goodput.unmeasured),
            incidents=survey.incidents.count(),
            attention=attention,
            acute=acute,
            queue=queue,
            running=running,
            pools=pool_rows(cluster),
            unreachable=self.unreachable,
        )

    def _names(self, now: float) -> Names:
        cluster, jobs = self._cluster, (each.job for each in reversed(self._survey.jobs.by_id.values()))
        racks = {name: tuple(cluster.racks[name].nodes) for name in sorted(cluster.racks)}
        if gone := tuple(name for name, node in cluster.nodes.items() if not node.rack):
            racks[""] = gone
        incidents = reversed(self._incidents_at(now)[1].by_id.values())
        return Names(
            jobs=[(job.id, job.name, job_state(job), round(job.submitted_at, 3)) for job in jobs],
            racks=racks,
            incidents=[(each.id, headline(each), each.began_at) for each in incidents],
        )


def _key(name: str, keys: Collection[str]) -> str:
    """The page knows a name that has invisible characters by their escapes."""
    if name in keys or "\\" not in name:
        return name
    return next((key for key in keys if plain(key) == name), name)
