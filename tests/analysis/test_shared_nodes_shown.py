"""What `status`, `explain`, the report and the measures say of a node that jobs share."""

import pytest

from rackward.analysis.explain.outlook import of_job, of_node, of_rack
from rackward.analysis.measures.gauges import allocated_nodes
from rackward.analysis.status import status_of
from rackward.console.rack_view import view_of
from rackward.events.jobs import Terms
from rackward.files.jobs import Submission
from rackward.files.topology import emulated_topology
from rackward.sim import simulation
from support.recording import Recording
from support.scenario import job_spec


@pytest.fixture
def fleet():
    fleet = Recording({"a": 1})
    fleet.submit("one", 1, gpus=1)
    fleet.submit("two", 1, gpus=2)
    fleet.submit("late", 1, gpus=2)
    return fleet


def test_status_has_the_gpus_of_each_job_and_no_drift(fleet):
    status = status_of(fleet.cluster)
    assert status.nodes["a01"].shared_by == {"one": 1, "two": 2}
    assert (status.jobs["two"].gpus, status.drift) == (2, [])
    assert "no shared node that it may use has 2 GPUs free" in status.jobs["late"].reason


def test_more_gpus_in_use_than_a_node_has_is_drift(fleet):
    fleet.foreign("cpu", ["a01"], partial=True)
    assert status_of(fleet.cluster).drift == []
    fleet.foreign("other", ["a01"], gpus=2)
    assert [drift.guarantee for drift in status_of(fleet.cluster).drift] == ["Exclusive"]


def test_a_job_with_room_on_a_shared_node_is_not_said_to_lack_it(fleet):
    fleet.hosted("next", 1, gpus=1, blocked_by="held")
    fleet.set_terms("next", Terms(blocked_by="resources"))
    assert "it fits now" in status_of(fleet.cluster).jobs["next"].reason


def test_explain_names_every_tenant(fleet):
    cluster = fleet.cluster
    assert "used by one (1 GPU) and two (2 GPUs)" in of_node(cluster, cluster.nodes["a01"], 0.0).summary
    assert "it runs one and two" in of_rack(cluster, cluster.racks["a"]).summary
    assert of_job(cluster, cluster.jobs["two"], 0).summary == "two runs on 2 GPUs of a01, beside one"


def test_the_report_counts_shares_and_names_every_tenant(fleet):
    assert allocated_nodes(fleet.cluster, "a") == 0.75
    assert view_of(fleet.cluster, "a").jobs == {"one": (0,), "two": (0,)}


@pytest.mark.parametrize("policy", ["rackward", "block", "naive"])
def test_a_simulation_counts_each_job_at_its_share_of_a_node(policy):
    jobs = [Submission(0, job_spec(f"j{gpus}", 1, gpus=gpus, duration=3600)) for gpus in (1, 2)]
    result = simulation.simulate(simulation.Scenario(emulated_topology(1), jobs), policy, allocations=True)
    summary = result.summary
    assert (summary.useful_node_hours, summary.turnaround_node_hours, summary.nodes_in_use) == (0.75,) * 3
    assert summary.lost_node_hours == 0
    assert [(stay.node, stay.start, stay.end) for stay in result.allocations] == [("r001-n01", 0, 3600)] * 2
