"""Incidents from a log that is read from the middle."""

import pytest

from rackward.analysis.incidents.timeline import Incidents, seq_of
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.stormy import stormy, switchy


@pytest.mark.parametrize("weather", [stormy, switchy])
@pytest.mark.parametrize("seed", range(4))
def test_what_is_told_is_what_the_whole_log_tells(weather, seed):
    cluster, trackers = Cluster(), {}
    for entry in weather(seed).entries:
        if cluster.seq % 3 == 0:
            trackers[cluster.seq] = Incidents(cluster)
        for tracker in trackers.values():
            tracker.before(cluster, entry)
        fold(cluster, entry)
        for tracker in trackers.values():
            tracker.after(cluster, entry)

    whole, told, cut = trackers[0].finish(cluster, cluster.time), 0, 0
    for start, tracker in trackers.items():
        seq, at = tracker.sure_after()
        found = tracker.finish(cluster, cluster.time)
        assert found == [each for each in whole if seq_of(each.id) > seq], start
        assert all(each in found for each in whole if each.began_at > at), start
        told, cut = told + bool(found), cut + (seq > start)
    assert cut and told > len(trackers) / 2
