import json
import re
from bisect import bisect_right

import pytest

from rackward.console import saved
from rackward.console.library import Library
from rackward.console.page import page
from rackward.console.survey import Survey
from rackward.state.cluster import Cluster
from support.console import saved_documents
from support.recording import Recording


@pytest.fixture(scope="module")
def library():
    fleet = Recording("a b")
    for number in range(60):
        fleet.running(f"j{number}", 2, "a")
        fleet.wait(number + 1)
        fleet.cancel(f"j{number}")
    fleet.submit("</script>", 1)
    fleet.fail("b01")
    survey, cluster = Survey(), Cluster()
    for entry in fleet.entries:
        survey.apply(cluster, entry)
    return Library(survey, cluster, "log")


def index_of(html):
    return json.loads(re.search(rb'id="saved">(.*?)</script>', html)[1])


def test_every_document_is_in_the_shard_that_the_index_names(library, monkeypatch):
    monkeypatch.setattr(saved, "_SHARD_BYTES", 10_000)
    html, left_out = saved.save(library, 0)
    shards = [saved_documents(line) for line in html.splitlines() if b'<script type="text/plain"' in line]
    assert len(shards) > 5 and not left_out
    for path in library.paths():
        shard = shards[bisect_right(index_of(html)["firsts"], path) - 1]
        assert shard[path] == json.loads(library.get(path, 0))


def test_past_the_limit_the_oldest_jobs_go_first_and_it_says_how_many(library, monkeypatch):
    monkeypatch.setattr(saved, "_SHARD_BYTES", 1)
    whole = saved.save(library, 0).html
    monkeypatch.setattr(saved, "MAX_BYTES", len(whole) - 10_000)
    html, left_out = saved.save(library, 0)
    gone = saved_documents(whole).keys() - saved_documents(html).keys()
    jobs = {path for path in gone if not path.startswith("tape/")}
    assert len(html) <= saved.MAX_BYTES and jobs and jobs == {f"job/j{n}" for n in range(len(jobs))}
    assert f"{len(jobs)} of 61 jobs" in left_out and index_of(html)["left_out"] == left_out


def test_the_lists_and_the_present_are_never_left_out(library, monkeypatch):
    monkeypatch.setattr(saved, "MAX_BYTES", 1)
    html, left_out = saved.save(library, 0)
    kept = saved_documents(html)
    assert kept.keys() == {
        "now",
        "tape",
        "names",
        "incidents",
        "trends",
        "times/0",
        f"tape/{kept['now']['chunk']}",
    }
    assert "36 of 36 nodes" in left_out


def test_only_a_live_page_may_make_requests():
    assert "connect-src 'self'" in page(live=True).policy and "connect-src" not in page(live=False).policy
    assert page(live=False).html.count(b"</script") == 1 and b"unsafe" not in page(live=True).policy.encode()
