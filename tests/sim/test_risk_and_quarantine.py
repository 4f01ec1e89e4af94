"""The simulator's faults count toward risk and quarantine, also in the replay of a log."""

from dataclasses import replace

import pytest

from rackward.adapters.emulated.physics import Physics
from rackward.events import decisions as d
from rackward.events.facts import VerdictRequested
from rackward.events.settings import Policy, Settings, ValidationSettings
from rackward.files.faults import Fault
from rackward.files.jobs import Submission
from rackward.files.topology import emulated_topology
from rackward.sim.history import HistoryReader
from rackward.sim.past import assumed
from rackward.sim.simulation import Scenario, simulate
from rackward.state.cluster import Cluster
from support import scenario as live

HOUR, DAY = 3600, 86_400
POLICY = {"quarantine_faults": 3, "quarantine_for": 10.0 * DAY}
LEMON = [Fault("r001-n01", day * DAY, day * DAY + HOUR) for day in (0, 4, 8)]


def fleet_with(faults, *jobs, **settings):
    """Each job is its day of arrival and its nodes."""
    submissions = [Submission(day * DAY, live.job_spec(f"j{day}", n, duration=HOUR)) for day, n in jobs]
    return Scenario(emulated_topology(1), submissions, faults, Settings(policy=Policy(**POLICY), **settings))


def play(scenario, policy="rackward"):
    entries = []
    return simulate(scenario, policy, allocations=True, on_entry=entries.append), entries


def quarantines(entries):
    return sum(isinstance(event, d.NodeQuarantined) for entry in entries for event in entry.commit.events)


def replayed(entries):
    reader, cluster = HistoryReader(Physics()), Cluster()
    for entry in entries:
        reader.apply(cluster, entry)
    return reader.finish(cluster)


@pytest.mark.parametrize(("policy", "first"), [("rackward", "n02"), ("block", "n01"), ("naive", "n01")])
def test_only_rackward_remembers_a_fault(policy, first):
    result, _ = play(fleet_with(LEMON[:1], (1, 16)), policy)
    assert min(stay.node for stay in result.allocations) == f"r001-{first}"


def test_a_job_that_needs_a_quarantined_node_starts_when_the_quarantine_ends():
    result, _ = play(fleet_with(LEMON, (9, 18)))
    assert (result.starts, result.dropped) == ({"j9": 18 * DAY}, set())


def test_no_node_waits_for_a_test_that_nothing_runs():
    scenario = fleet_with(LEMON[:1], (1, 18), validation=ValidationSettings())
    assert play(scenario)[0].starts == {"j1": DAY}
    assert assumed(replace(scenario, submissions=[]))["validation"] == 1


def test_a_replay_leaves_each_policy_to_decide_on_a_recorded_quarantine():
    first, entries = play(fleet_with(LEMON, (9, 18)))
    history = replayed(entries)
    assert history.assumed["quarantines"] == 1
    assert play(history.scenario)[0].starts == first.starts
    assert play(history.scenario, "block")[0].starts == {"j9": 9 * DAY}


@pytest.mark.parametrize(("repaired", "expected"), [(True, 1), (False, 0)])
def test_a_replayed_return_overrules_a_quarantine_only_if_it_was_an_operators(repaired, expected):
    s, entries = live.Scenario("a", prefer_reliable=False), []
    s.world = live.World(s.host, s.cluster.settings, lambda c, e: (entries.append(e), s._fold(c, e))[1])
    for _ in range(3):
        s.fail("a01")
        s.wait(HOUR)
        s.tell(VerdictRequested("a01", "return", repaired=repaired))
        s.wait(4 * DAY)
    scenario = replace(replayed(entries).scenario, settings=Settings(policy=Policy(**POLICY)))
    assert quarantines(play(scenario)[1]) == expected
