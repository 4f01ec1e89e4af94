"""Which job a name means."""

from rackward.analysis.explain.explanation import Explainer
from rackward.events import facts as f
from rackward.events.jobs import JobSpec, Terms
from rackward.state.cluster import Cluster
from support.recording import Recording


def explained(fleet, name):
    cluster = Cluster()
    explainer = Explainer(name, cluster)
    for entry in fleet.entries:
        explainer.apply(cluster, entry)
    return explainer.explain(cluster, "job", cluster.time, None)


def test_a_job_that_comes_before_its_namesake_has_ended_takes_the_name_then():
    fleet = Recording("a")
    fleet.tell(f.JobSubmitted("llm#1", JobSpec(name="llm", nodes=12, kind="hosted"), Terms()))
    fleet.tell(f.JobSubmitted("llm#2", JobSpec(name="llm", nodes=4, kind="hosted"), Terms()))
    assert "12 nodes" in explained(fleet, "llm").history[0].text

    fleet.tell(f.JobExited("llm#1", 1, 9, "cancelled"))

    found = explained(fleet, "llm")
    assert found.state != "cancelled" and "4 nodes" in found.history[0].text
    assert explained(fleet, "llm#1").state == "cancelled"
