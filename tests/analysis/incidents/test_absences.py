"""A node's incident lasts until it is back in service."""

import pytest

from rackward.analysis.incidents.post_mortem import Tariff, headline, markdown
from rackward.events import facts as f
from rackward.events.settings import Settings, ValidationSettings
from support.recording import Recording, incidents

HOUR, DAY = 3600, 86_400


@pytest.fixture
def fleet():
    return Recording("a b", settings=Settings(validation=ValidationSettings(spares_every=0)))


def end_test(fleet, result):
    fleet.wait(600)
    fleet.tell(f.ValidationFinished(next(iter(fleet.cluster.ledger.tests)), result, "why"), by="validation")


def test_a_node_that_fails_its_test_is_in_one_incident_until_it_passes(fleet):
    fleet.fail("a01")
    for result in ("failed", "passed"):
        fleet.wait(1200)
        fleet.bring_back("a01")
        assert incidents(fleet)[0].returned_at is None
        end_test(fleet, result)

    [found] = incidents(fleet)

    test = ("proving_started", "validation_ordered", "validation_ended")
    assert [step.type for step in found.timeline][1:] == ["node_failed", *test] * 2 + ["node_proved"]
    assert (found.returned_at, found.down_node_hours) == (fleet.world.now, 1)


def test_a_node_that_fails_anew_while_it_proves_is_not_counted_out_twice(fleet):
    fleet.fail("a01")
    fleet.bring_back("a01")
    fleet.wait(600)
    fleet.signal("a01", "fatal")
    fleet.wait(2400)
    fleet.clear("a01")
    end_test(fleet, "passed")

    found = [(each.returned_at, each.down_node_hours) for each in incidents(fleet)]

    assert found == [(fleet.world.now, 1 / 6), (fleet.world.now, 5 / 6)]


def test_an_idle_node_that_fails_its_test_has_an_incident(fleet):
    fleet.tell(f.ValidationRequested("a01"))
    end_test(fleet, "failed")

    [found] = incidents(fleet)

    assert headline(found) == "a01 failed its test"
    assert [step.type for step in found.timeline] == ["validation_ordered", "validation_ended", "node_failed"]


def test_the_failures_of_a_broken_test_are_one_incident(fleet):
    for node in ("a01", "a02"):
        fleet.tell(f.ValidationRequested(node))
        end_test(fleet, "failed")
    end_test(fleet, "failed")
    back = fleet.world.now
    fleet.wait(HOUR)
    end_test(fleet, "passed")

    [found] = incidents(fleet)

    assert (headline(found), found.returned_at) == ("the site's test was broken, and failed 2 nodes", back)
    assert found.timeline[-1].type == "validation_breaker_reset"


def test_a_quarantine_is_part_of_the_fault_that_led_to_it():
    fleet = Recording("a b")
    for _ in range(4):
        fleet.wait(5 * DAY)
        fleet.signal("a01", "fatal")
        fleet.clear("a01")
    assert incidents(fleet)[-1].returned_at is None
    fleet.wait(20 * DAY)

    *_, last = incidents(fleet)

    assert [step.type for step in last.timeline][-2:] == ["node_quarantined", "node_returned"]
    assert last.down_node_hours == 14 * 24
    assert "| Quarantined | a01 |" in markdown(last, Tariff(4, None))
