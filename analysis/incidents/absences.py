"""Follows each node from its fault until it is back in service: its remedy, its tests and its quarantine."""

from collections.abc import Callable

from rackward.analysis.incidents.incident import Step
from rackward.analysis.incidents.outages import Case, add_step
from rackward.analysis.story import sentence_of
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.commit import Entry, Event, type_name
from rackward.state.cluster import Cluster
from rackward.state.doubt import is_doubted

_OF_THE_BREAKER = (d.BreakerTripped, d.BreakerReset, d.Resumed, d.PolicySet)


class Absences:
    def __init__(self, start: Cluster) -> None:
        self.cases: dict[str, Case] = {}  # by node
        # Their cases, if they have any, began before the log that is read.
        self.unseen = {node.name for node in start.nodes.values() if node.health != "healthy" and node.rack}
        self.tests: dict[str, list[Step]] = {}  # the latest test of each node
        self.verdicts: dict[str, Step] = {}  # the latest, of each node that is out with no case

    def begin(self, case: Case, at: float) -> None:
        """A node may fail again before it is back. Its time out of service is then the new case's."""
        if earlier := self.cases.get(case.fault.node):
            case.earlier, earlier.out_until = earlier, at
        self.cases[case.fault.node] = case

    def note(self, event: Event, step: Callable[[], Step]) -> None:
        """Any event but a node's new failure."""
        match event:
            case d.NodeReturned() | d.NodeProved() | d.NodeRemoved():
                self._end(event.node, step)
            case d.NodeFailed():
                pass
            case d.Verdict():
                self.add_verdict(event, step())
            case d.RemedyOrdered() | f.RemedyFinished() | f.NodeBooted() if event.node in self.cases:
                self.add((event.node,), step())
            case d.ValidationOrdered():
                self.add(event.nodes, told := step())
                self.tests.update((name, [told]) for name in event.nodes)
            case d.ValidationEnded():
                self.add(event.nodes, told := step())
                for name in self.tests.keys() & event.nodes:
                    self.tests[name].append(told)
            case d.RackTested() | d.ValidationBreakerTripped():
                self.add(event.nodes, step())

    def add(self, nodes: tuple[str, ...], step: Step) -> None:
        for name in self.cases.keys() & nodes:
            add_step(self.cases[name].steps, step)

    def add_verdict(self, event: d.Verdict, step: Step) -> None:
        case = self.cases.get(event.node)
        if case is None:
            self.verdicts[event.node] = step
            return
        add_step(case.steps, step)
        case.fault.doubted = False
        case.fault.quarantined |= isinstance(event, d.NodeQuarantined)
        if case.fault.verdict_at is None and not isinstance(event, d.NodeSuspected | d.NodeSilenced):
            case.fault.verdict_at = step.at

    def _end(self, node: str, step: Callable[[], Step]) -> None:
        self.unseen.discard(node)
        self.verdicts.pop(node, None)
        case = self.cases.pop(node, None)
        while case:
            case.steps.append(back := step())
            case.fault.returned_at, case.fault.doubted = back.at, False
            case = case.earlier

    def follow_doubt(self, cluster: Cluster, entry: Entry) -> None:
        events = entry.commit.events
        verdicts = {
            event.node: index for index, event in enumerate(events) if isinstance(event, d.NodeFailed)
        }
        of_all = any(isinstance(event, _OF_THE_BREAKER) for event in events)
        for name in self.cases if of_all else self.cases.keys() & verdicts:
            case, node = self.cases[name], cluster.nodes[name]
            if case.fault.doubted == (doubted := is_doubted(cluster, node)):
                continue
            case.fault.doubted = doubted
            if not doubted and name in verdicts:
                index, kind = verdicts[name], type_name(events[verdicts[name]])
                text = sentence_of(entry, index, cluster)
            else:
                index, kind = len(events), "doubted" if doubted else "believed"
                text = f"the breaker {'doubts' if doubted else 'no longer doubts'} the verdict"
            case.steps.append(Step(entry.at, entry.seq, index, kind, text))
