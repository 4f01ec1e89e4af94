"""A service's replicas lie in several racks, and a defrag moves them only within its budget."""

from collections import Counter

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import Service, Terms
from rackward.state.fold.facts import fold_fact
from rackward.state.snapshot import dump, restore_records
from support.scenario import Scenario, job_spec

LLM = Service("llm")


def serve(s, replicas, size=4, service=LLM):
    specs = [job_spec(f"llm-{n}", size, restart_safe=True) for n in range(replicas)]
    return s.tell(*(f.JobSubmitted(spec.name, spec, Terms(service=service)) for spec in specs))


def racks(s):
    return Counter(rack for name in s.cluster.jobs if name.startswith("llm") for rack in s.racks(name))


def fragmented(service=LLM, replicas="ab", big=16):
    """No rack takes `big` unless a replica leaves it, and rack c has room for both."""
    s = Scenario("a b c", spares=0, max_slice=18)
    s.running("fixed", 6, "c")
    for number, rack in enumerate(replicas):
        s.running(f"llm-{number}", 4, rack, restart_safe=True)
        s.set_terms(f"llm-{number}", Terms(service=service))
    s.submit("big", big, slice=16)
    return s


def test_replicas_that_come_together_are_shared_between_two_racks():
    s = Scenario("a b c")
    serve(s, 4)
    assert racks(s) == {"a": 2, "b": 2}


def test_other_jobs_are_packed_as_before():
    s = Scenario("a b c")
    serve(s, 4, service=None)
    assert racks(s) == {"a": 4}


def test_no_replica_waits_for_another_rack():
    s = Scenario("a b")
    s.running("big", 16, "b")
    serve(s, 4)
    assert racks(s) == {"a": 4}


def test_a_replica_that_loses_its_rack_does_not_join_the_other():
    s = Scenario({"a": 18, "b": 4, "c": 18})
    serve(s, 2)
    assert racks(s) == {"a": 1, "b": 1}
    s.fail("b01")
    assert racks(s) == {"a": 1, "c": 1}


def test_a_resized_replica_is_first_in_line_after_a_rebuild_too():
    s = Scenario("a")
    serve(s, 1)
    rebuilt = restore_records(dump(s.cluster))
    resized = f.JobSubmitted("llm-0#2", job_spec("llm-0", 8), Terms(service=LLM))
    fold_fact(rebuilt, resized, "9.0", "kubernetes")
    assert rebuilt.jobs["llm-0#2"].at_front


def test_a_defrag_does_not_put_all_replicas_in_one_rack():
    s = fragmented()
    s.running("other", 8, "b")
    s.wait(600)
    assert (s.state("big"), len(racks(s))) == ("running", 2)


def test_a_plan_stops_one_replica_of_a_service_at_most():
    for service, state in ((LLM, "queued"), (None, "running")):
        s = fragmented(service, big=32)
        s.wait(300)
        assert s.state("big") == state


def test_a_replica_that_its_service_cannot_spare_is_moved_only_once_it_can():
    s = fragmented(Service("llm", may_move=False))
    assert not s.wait(300).of(d.PlanStarted)
    s.set_terms("llm-0", Terms(service=LLM))
    s.wait(300)
    assert s.state("big") == "running"


def test_a_stop_allows_for_the_start_of_one_more_replica():
    s = fragmented(Service("llm", lead_time=900))
    asked_at = s.world.now + 60
    assert s.wait(60).one(d.StopOrdered).due == asked_at + 900 + 30


def test_a_replica_whose_stop_is_refused_is_not_forced():
    s = fragmented()
    s.host.refusing = {"llm-0": "no room for one more replica", "llm-1": "no room for one more replica"}
    decisions = s.wait(200)
    assert decisions.of(d.PlanAbandoned)
    assert not any(order.force for order in decisions.of(d.StopOrdered))
