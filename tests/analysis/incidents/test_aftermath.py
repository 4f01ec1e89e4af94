"""What an incident costs after its job runs again: the nodes that it is without, and its restart."""

import pytest

from rackward.adapters.emulated.physics import Physics
from rackward.analysis.incidents.post_mortem import Tariff, document
from rackward.analysis.incidents.timeline import Incidents
from rackward.cli.commands.incidents import _lines
from rackward.cli.render.narration import summary
from rackward.events import facts as f
from rackward.events.jobs import JobSpec, Terms
from rackward.files.faults import Fault
from rackward.files.jobs import Submission
from rackward.files.topology import emulated_topology
from rackward.sim.simulation import Scenario, simulate
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.recording import Recording, incidents
from support.scenario import job_spec

HOUR = 3600


def played(*losses, until=None):
    """A job of four racks and 10 h. Each loss is a rack, and the hours at which 4 nodes go and return."""
    figures = {"duration": 10.0 * HOUR, "keeps_state": 1.0}
    spec = JobSpec(name="llm", nodes=64, min_nodes=32, slice=16, emulated=figures)
    faults = [
        Fault(f"{rack}-n0{n}", start * HOUR, end and end * HOUR)
        for rack, start, end in losses
        for n in range(1, 5)
    ]
    entries, tracker, cluster = [], Incidents(), Cluster()
    scenario = Scenario(emulated_topology(4), [Submission(0, spec)], faults, physics=Physics(), until=until)
    end = simulate(scenario, on_entry=entries.append).summary.seconds
    for entry in entries:
        tracker.before(cluster, entry)
        fold(cluster, entry)
        tracker.after(cluster, entry)
    return tracker.finish(cluster, end), tracker.goodput.total(end).both, cluster


def shrunk(found, rack):
    return sum(hit.shrunk_node_hours for each in found if each.rack == rack for hit in each.jobs)


def test_a_shrink_costs_the_missing_slice_until_the_growth():
    found, _, _ = played(("r001", 1, 3))
    assert sum(each.lost_node_hours for each in found) == pytest.approx(48 * 300 / HOUR + 16 * 2, abs=1e-3)
    tariff = Tariff(4, None)
    assert "144.0 GPU-hours, with 128.0 from running on fewer nodes;" in [*_lines(found, tariff, False)][-1]
    assert document(found[0], tariff)["jobs"][0]["shrunk_gpu_hours"] == 128 / 4


@pytest.mark.parametrize(("until", "hours"), [(2 * HOUR, 1), (None, 300 / HOUR + 9 * 64 / 48)])
def test_with_no_growth_it_counts_until_now_or_the_jobs_end(until, hours):
    found, _, _ = played(("r001", 1, None), until=until)
    assert shrunk(found, "r001") == pytest.approx(16 * hours)


def test_shrinks_that_overlap_add_up_to_what_goodput_counts():
    found, seconds, _ = played(("r001", 1, 6), ("r002", 2, 4))
    assert (shrunk(found, "r001"), shrunk(found, "r002")) == pytest.approx((16 * 5, 16 * 2))
    assert seconds["waiting"] / HOUR == pytest.approx(16 * 7)


def test_the_closing_line_of_up_counts_resizes_only_if_there_were_any():
    assert summary(played(("r001", 1, 3))[2])[0].endswith("0 defrag moves, 1 shrink, 1 growth.")
    assert summary(played()[2])[0].endswith("0 defrag moves.")


class Launched(Recording):
    """Its launcher tells of its nodes, and sees no steps."""

    def __init__(self):
        super().__init__("a b")
        self.revision = 1
        spec = job_spec("el", 4, kind="hosted", external=True, slice=2, min_nodes=2)
        nodes = ("a01", "a02", "b01", "b02")
        self.tell(f.JobSubmitted("el", spec, self._terms()), f.AllocationSeen("el", 0, 1, nodes))
        self.wait(1000)

    def _terms(self, **more):
        return Terms(stoppable=False, repair="none", launcher="present", **more)

    def restart(self, nodes, took, lost=None):
        self.revision += 2
        self.tell(f.JobChanged("el", self.revision, self._terms(not_running="starting")))
        if lost:
            self.fail(lost)
        self.wait(took)
        self.tell(f.AllocationSeen("el", 0, self.revision, tuple(nodes.split())))
        self.tell(f.JobChanged("el", self.revision + 1, self._terms()))

    def goodput(self):
        tracker, cluster = Incidents(), Cluster()
        for entry in self.entries:
            fold(cluster, entry)
            tracker.goodput.after(cluster, entry)
        return tracker.goodput.total(self.world.now)


@pytest.mark.parametrize(("waited", "assumed"), [(0, 0), (45, 45), (1000, 300)])
def test_restart_time_counts_only_as_far_as_it_has_passed_and_is_called_assumed(waited, assumed):
    fleet = Launched()
    fleet.restart("a03 a02 b01 b02", 18, lost="a01")
    fleet.wait(waited)

    [found] = incidents(fleet)
    assert found.lost_node_hours == pytest.approx(4 * (18 + assumed) / HOUR)
    assert found.jobs[0].assumed_node_hours == pytest.approx(4 * assumed / HOUR)
    said = f", with {16 * assumed / HOUR:.1f} assumed from restart_time."
    assert (said in "".join(_lines([found], Tariff(4, None), False))) == bool(assumed)


def test_a_swap_a_shrink_and_a_growth_are_two_faults_and_no_second_counts_twice():
    fleet = Launched()
    fleet.restart("a03 a02 b01 b02", 16, lost="a01")
    fleet.wait(2)
    fleet.restart("b01 b02", 16, lost="a03")
    fleet.wait(20)
    fleet.restart("b01 b02 b03 b04", 1)
    fleet.wait(1000)

    lost = [each.lost_node_hours * HOUR for each in incidents(fleet)]
    assert lost == pytest.approx([4 * (16 + 2), 4 * 16 + 2 * 20 + 2 * 21])
    assert fleet.goodput().faults == 2
