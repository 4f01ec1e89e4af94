"""What owners are told, and how often."""

from rackward.events.facts import JobStalled
from rackward.events.jobs import Terms
from rackward.events.progress import Evidence
from rackward.runtime.loops.notices import REWORD_EVERY, WRITES_AT_ONCE, Notices
from rackward.state.cluster import Changes
from support.scenario import Scenario


class Owners:
    def __init__(self, s):
        self.s, self.notices = s, Notices()

    def look(self):
        s = self.s
        self.notices.look_at(s.cluster.jobs)
        due = self.notices.due(s.cluster, s.world.now)
        for notice in due:
            self.notices.sent(notice, s.world.now)
        return due

    def hear(self):
        return {notice.job: (notice.topic, notice.text) for notice in (*self.look(), *self.look())}


def test_an_owner_hears_once_why_a_job_waits_and_that_it_no_longer_does():
    s = Scenario("a")
    owners = Owners(s)
    s.submit("first", 16)
    s.submit("second", 16)

    heard = owners.hear()
    assert list(heard) == ["second"] and heard["second"][0] == "waiting" and "16" in heard["second"][1]
    s.wait(2 * REWORD_EVERY)
    assert not owners.hear()

    s.finish("first")
    assert owners.hear() == {"second": ("", "")}
    assert not owners.hear()


def test_a_state_that_passes_between_two_looks_is_not_told():
    s = Scenario("a")
    owners = Owners(s)
    s.submit("first", 16)
    s.submit("second", 16)

    assert not owners.look()
    s.finish("first")
    assert not owners.hear()


def test_rejections_lost_ranks_refusals_and_protections_are_told():
    s = Scenario("a b c")
    s.submit("odd", 32, slice=10)
    s.submit("short", 16)
    s.evict("short", "a03")
    s.host.refusing["refused"] = "a webhook says no"
    s.submit("refused", 16)
    s.submit("pinned", 4, restart_safe=True)
    s.host_says("pinned", repair="none", protection="it was submitted with --no-requeue")

    heard = Owners(s).hear()

    expected = {
        "odd": ("rejected", "slice of 8"),
        "short": ("degraded", "a03"),
        "refused": ("stuck", "a webhook says no"),
        "pinned": ("protected", "--no-requeue"),
    }
    assert heard.keys() == expected.keys()
    for job, (topic, words) in expected.items():
        assert heard[job][0] == topic and words in heard[job][1]


def test_an_owner_hears_why_no_evidence_could_be_collected_of_a_stall_and_of_a_hang():
    s = Scenario("a")
    s.submit("llm", 16)

    for passed, topic in (("", "stalled"), ("hang_after", "hung")):
        s.wait(300)
        s.tell(JobStalled("llm", 120, passed=passed, evidence=Evidence(missing="a01 has no xargs")))
        s.wait(s.host.delay)

        heard, text = Owners(s).hear()["llm"]
        assert heard == topic and "no evidence could be collected: a01 has no xargs" in text
        assert "names no rank" not in text


def test_nobody_is_told_anything_where_rackward_only_observes():
    s = Scenario("a", mode="observe")
    s.submit("odd", 32, slice=10)
    s.submit("waits", 16, Terms(protection="a budget"))

    assert not Owners(s).hear()


def test_a_long_queue_is_told_a_part_at_a_time_until_all_have_heard():
    s = Scenario("a")
    s.submit("first", 16)
    for number in range(120):
        s.submit(f"j{number}", 16)
    owners = Owners(s)

    rounds = [len(owners.look()) for _ in range(5)]

    assert (max(rounds), sum(rounds)) == (WRITES_AT_ONCE, 120)


def test_a_wait_is_told_with_its_cause_and_with_what_its_owner_could_ask_for():
    s = Scenario("a b", defrag=False)
    for rack in "ab":
        s.running(f"on-{rack}", 7, rack)
    s.submit("wide", 16, slice=16)
    owners = Owners(s)

    [notice] = owners.look() + owners.look()

    assert (notice.cause, notice.options) == ("fragmentation", ("slice=8",))
    s.wait(2 * REWORD_EVERY)
    assert not owners.hear()


def test_a_job_that_waited_through_a_release_is_told_of_again_after_the_resume():
    s = Scenario("a")
    s.submit("first", 16)
    s.submit("second", 16)
    s.release()
    notices = Notices()
    notices.look_at(s.cluster.jobs)
    assert not notices.due(s.cluster, s.world.now)

    s.resume()

    assert [each.job for _ in range(2) for each in notices.due(s.cluster, s.world.now)] == ["second"]


def test_a_release_that_is_over_before_the_next_look_has_the_wait_told_again():
    s = Scenario("a")
    s.submit("first", 16)
    s.submit("second", 16)
    owners = Owners(s)
    told = owners.hear()

    for act in (s.release, s.resume):
        act()
        owners.notices.notice(s.cluster, Changes(pools={"default"}))

    assert list(told) == ["second"] and owners.hear() == told
