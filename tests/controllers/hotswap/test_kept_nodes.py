"""A job with standbys that is requeued, shrinks or grows. The test plays its host, which takes no intents."""

from msgspec.structs import replace

from rackward.events import decisions as d
from rackward.events import facts as f
from rackward.events.jobs import NO_ROOM_FOR_STANDBYS, JobSpec, Terms
from rackward.state.fences import fence_of
from support.scenario import Scenario, span

TERMS = Terms(stoppable=False, repair="none", launcher="present", requeues=True, standbys_a_slice=2)


def whole(racks):
    return tuple(name for rack in racks for name in span(rack, 1, 18))


class Training(Scenario):
    """The job has asked for two racks, and starts on a and b unless a rack is `taken`."""

    def __init__(self, racks, taken="", **spec):
        super().__init__(racks, restart_time=100, degraded_timeout=1000, start_timeout=300)
        if taken:
            self.running("other", 16, taken)
        self.host.refusing["llm"] = "not yet"
        spec = JobSpec(name="llm", nodes=32, slice=16, kind="hosted", restart_safe=True, **spec)
        self.tell(f.JobSubmitted("llm", spec, TERMS))
        self.job = self.cluster.jobs["llm"]
        if not taken:
            self.runs("ab")

    def _says(self, report, *nodes, **terms):
        at = self.cluster.seq
        changed = f.JobChanged("llm", at, replace(TERMS, **terms))
        return self.tell(changed, report("llm", self.job.intent.generation, at, *nodes))

    def runs(self, racks, idle=(), **terms):
        ranks = tuple(name for rack in racks for name in span(rack, 1, 16))
        standbys = (*(name for rack in racks for name in span(rack, 17, 18)), *idle)
        return self._says(f.AllocationSeen, ranks, standbys=standbys, **terms)

    def waits(self, **terms):
        return self._says(f.JobStopped, **terms)

    def fenced(self):
        fences = (fence_of(self.cluster, rack) for rack in sorted(self.cluster.racks))
        return tuple(name for fence in fences for name, job in fence.held.items() if job == "llm")


def test_a_requeue_keeps_the_sound_rack_and_a_free_one_from_waiting_jobs():
    fleet = Training("a b c d")

    requeue = fleet.fail("b01", "b02", "b03").one(d.JobRequeued)
    fleet.waits()
    fleet.submit("first", 16)
    fleet.submit("second", 16)

    assert (requeue.keeps, requeue.size) == (whole("ac"), 32)
    assert fleet.fenced() == whole("ac")
    assert (fleet.racks("first"), fleet.state("second")) == ({"d": 16}, "queued")
    fleet.runs("ac")
    assert (fleet.state("llm"), fleet.fenced()) == ("running", ())


def test_with_no_full_set_it_keeps_its_survivors_until_there_is_one():
    fleet = Training("a b")
    assert fleet.fail("b01", "b02", "b03").one(d.JobRequeued).size is None
    fleet.waits()
    assert fleet.fenced() == (*whole("a"), *span("b", 4, 18))

    assert fleet.bring_back("b01", "b02", "b03").of(d.JobRequeued)[-1].size == 32
    assert fleet.fenced() == whole("ab")


def test_kept_nodes_go_back_after_the_timeout_a_release_or_a_cancel():
    for ending in (lambda fleet: fleet.wait(2), Training.release, lambda fleet: fleet.cancel("llm")):
        fleet = Training("a b")
        fleet.fail("b01", "b02", "b03")
        fleet.waits()
        fleet.wait(999)
        assert len(fleet.job.occupied) == 33

        ending(fleet)

        assert (fleet.job.occupied, fleet.fenced()) == ({}, ())


def test_a_job_that_its_launcher_can_shrink_is_left_to_it():
    fleet = Training("a b", min_nodes=16)

    assert not fleet.fail("b01", "b02", "b03").of(d.JobRequeued)
    assert fleet.runs("a", idle=whole("b")).one(d.JobResized).by_host
    assert fleet.wait(3600) == []


def test_a_least_size_that_only_its_launcher_states_counts_too():
    fleet = Training("a b")
    fleet.runs("ab", min_nodes=16)

    assert not fleet.fail("b01", "b02", "b03").of(d.JobRequeued)
    assert fleet.wait(61).one(d.JobRequeued).size == 16


def test_with_its_launcher_lost_it_comes_back_at_the_size_that_there_is_room_for():
    fleet = Training("a b", min_nodes=16)
    fleet.fail("a01")

    requeue = fleet.runs("ab", launcher="lost").one(d.JobRequeued)

    assert (requeue.keeps, fleet.job.spec.nodes, fleet.job.spec.asked) == (whole("b"), 16, 32)


def test_it_grows_by_a_requeue_once_a_whole_segment_is_there_and_that_pays():
    fleet = Training("a b", min_nodes=16)
    fleet.fail("b01", "b02", "b03")
    fleet.runs("a", idle=whole("b"))
    fleet.bring_back("b01", "b02", "b03")
    assert fleet.wait(99) == []

    assert fleet.wait(2).one(d.StopOrdered).job == "llm"
    assert fleet.fenced() == whole("ab")
    assert fleet.waits().one(d.JobRequeued).size == 32
    assert fleet.fenced() == whole("ab")


def test_it_does_not_grow_onto_a_rack_that_lacks_its_standbys():
    fleet = Training("a b", min_nodes=16)
    fleet.fail("b01", "b02", "b03")
    fleet.runs("a", idle=whole("b"))

    fleet.bring_back("b01", "b02")

    assert fleet.wait(3600) == []


def test_a_waiting_job_starts_at_its_least_size_only_if_it_lacks_nothing_but_room():
    fleet = Training("a b", taken="b", min_nodes=16)
    assert fleet.waits(blocked_by="Slurm's Priority") == []

    assert fleet.waits(blocked_by=NO_ROOM_FOR_STANDBYS).one(d.JobRequeued).keeps == whole("a")

    fleet.waits(blocked_by=NO_ROOM_FOR_STANDBYS)
    assert fleet.wait(301).one(d.JobRequeued).reason.code == "kept_too_long"
    assert (fleet.job.spec.nodes, fleet.fenced()) == (32, ())
