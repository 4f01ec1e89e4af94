"""Services that start together, and a replica that comes back with another size."""

from rackward.analysis.status import status_of
from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import Service, Terms
from support.scenario import Scenario, job_spec

OTHER = {"prefill": "decode", "decode": "prefill"}


def replica(s, name, nodes, **spec):
    service = name.partition("-")[0]
    return s.submit(name, nodes, Terms(service=Service(service), starts_with=(OTHER[service],)), **spec)


def reason(s, name):
    return status_of(s.cluster).jobs[name].reason


def test_no_replica_starts_before_the_other_service_has_one_that_fits():
    s = Scenario("a b", defrag=False)
    s.running("x", 6, "a")
    s.running("y", 6, "b")

    replica(s, "prefill-0", 4)
    replica(s, "prefill-1", 2)
    assert "it starts with decode, but no such workload waits" in reason(s, "prefill-0")
    replica(s, "decode-0", 16)
    s.submit("small", 4)

    assert s.log.jobs(d.JobPlaced) == ["x", "y", "small"]
    assert "for role decode it needs 1 rack with 16 free nodes" in reason(s, "prefill-1")
    freed = s.cancel("x", "y")
    assert freed.jobs(d.JobPlaced) == ["prefill-0", "decode-0", "prefill-1"]
    assert list(s.racks("decode-0").values()) == [16]


def test_two_that_fit_only_one_at_a_time_get_a_hold_and_start_as_it_clears():
    s = Scenario("a", spares=0)
    s.submit("x", 8)
    replica(s, "prefill-0", 6)
    replica(s, "decode-0", 8)
    assert "the racks do not take them all" in reason(s, "decode-0")

    s.wait(s.cluster.settings.policy.hold_after + 1)
    s.submit("later", 8)
    assert s.state("later") == "queued"

    assert s.finish("x").jobs(d.JobPlaced) == ["prefill-0", "decode-0"]


def test_none_starts_while_the_partner_of_a_partner_is_missing():
    s = Scenario("a b")
    s.submit("pre-0", 4, Terms(service=Service("pre"), starts_with=("decod",)))
    s.submit("dec-0", 4, Terms(service=Service("dec"), starts_with=("pre",)))

    for name in ("pre-0", "dec-0"):
        assert "it starts with decod, but no such workload waits" in reason(s, name)
        assert "rackward.dev/starts-with of pre" in reason(s, name)
    assert not s.log.jobs(d.JobPlaced)

    s.submit("decod-0", 4, Terms(service=Service("decod"), starts_with=("dec",)))
    assert sorted(s.log.jobs(d.JobPlaced)) == ["dec-0", "decod-0", "pre-0"]


def test_once_one_runs_each_scales_by_itself():
    s = Scenario("a b")
    replica(s, "prefill-0", 4)
    replica(s, "decode-0", 4)
    s.cancel("decode-0")

    replica(s, "prefill-1", 4)

    assert s.state("prefill-1") == "running"


def test_a_replica_that_awaits_its_partner_does_not_keep_defrag_from_the_jobs_behind_it():
    s = Scenario("a b", spares=0)
    s.running("x", 4, "a", restart_safe=True)
    s.running("y", 4, "b", restart_safe=True)
    replica(s, "prefill-0", 2, priority=2)

    s.submit("large", 16, priority=1)
    s.wait(3600)

    assert (s.state("large"), s.state("prefill-0")) == ("running", "queued")


def test_a_replica_that_is_resized_keeps_the_room_that_it_had_from_a_job_that_waits():
    s, terms = Scenario("a", spares=0), Terms(service=Service("llm"))
    s.submit("llm-0", 16, terms)
    s.submit("waiting", 8)

    s.fleet.exit(s.fleet.jobs["llm-0"], "cancelled", s.world.now)
    s.fleet.outbox.append(f.JobSubmitted("llm-0#2", job_spec("llm-0", 12), terms))
    s.tell()

    assert (s.state("llm-0#2"), s.state("waiting")) == ("running", "queued")
