"""What each service is sent. Slack, Teams and PagerDuty cannot run here, so a request is only caught."""

import asyncio
import json
import logging
from types import SimpleNamespace

import pytest
import requests

from rackward.analysis.attention import Item
from rackward.analysis.attention_since import CLEARED
from rackward.events.errors import InputError
from rackward.runtime.config.file import parse_config
from rackward.runtime.config.notify import NotifyTable
from rackward.runtime.config.table import Table
from rackward.runtime.notify.delivery import MAX_URL, Order, carry_out
from rackward.runtime.notify.endpoint import Endpoint
from rackward.runtime.notify.message import MAX_PART, Batch, compose, fit_to_send
from support.endpoints import SECRET, MailServer, Webhook, listening
from support.nats import eventually

NAME = "<!channel> @everyone <at>ada</at> [pay](https://example.org) *b* <b>\r\nBcc: eve@example.org"
LINK = "https://console.example.org/#/job/llm%231"
SLACK = "slack://TEAM/BOT/madeup"
TEAMS = "workflows://teams.invalid/workflow1/signature1"
DISCORD = f"discord://{'1' * 18}/{'t' * 64}"


def message(name=NAME):
    words = dict.fromkeys(("subject", "title", "happened", "affects", "done", "todo", "command"), name)
    item = Item(kind="job_lost", id="", since=0.0, link="#/job/llm%231", **words)
    return compose(Batch(("abc123",)), [fit_to_send(item)], "prod", "https://console.example.org/", [""])


@pytest.fixture
def request_to(monkeypatch):
    sent = []

    def send(session, request, **_):
        sent.append(json.loads(request.body))
        return SimpleNamespace(status_code=200, content=b"ok", text="ok", headers={})

    monkeypatch.setattr(requests.Session, "send", send)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logging.getLogger("apprise"), name, getattr(logging.getLogger("apprise"), name))

    def to(url, name=NAME):
        assert not carry_out(Order(url, "", message(name))).problem
        return sent.pop()

    return to


@pytest.mark.parametrize("url", [SLACK, f"{SLACK}?blocks=yes", f"{SLACK}?format=markdown", TEAMS, DISCORD])
def test_a_jobs_name_mentions_nobody_and_links_nowhere_in_a_chat(request_to, url):
    text = json.dumps(request_to(url), ensure_ascii=False)
    for markup in ("<!", "@everyone", "<at>", "<b>", "](https://example", "https://example.org", "github"):
        assert markup not in text
    assert LINK in text and "abc123" in text and "channel" in text


def test_teams_gets_no_emphasis_from_a_name(request_to):
    title, body = (block["text"] for block in request_to(TEAMS)["attachments"][0]["content"]["body"])
    assert title == "Rackward: job lost" and "*b*" not in body and r"\*b\*" in body


def test_pagerduty_gets_the_id_as_its_key_and_a_summary_that_fits(request_to):
    sent = request_to("pagerduty://integrationkey@apikey", "x" * 5000)
    assert (sent["dedup_key"], sent["links"]) == ("abc123", [{"href": LINK}])
    assert 1000 < len(sent["payload"]["summary"]) <= 1024


def test_a_long_part_is_cut_and_a_command_is_never():
    sent = message("x" * 5000)
    assert len(sent.title) == MAX_PART and sent.lines[-1] == "Command: rackward status --cluster prod"


@pytest.mark.parametrize("form", ["", "&format=html"])
async def test_a_jobs_name_adds_no_header_and_no_tag_to_a_mail(form):
    with listening(MailServer()) as server:
        assert not (await Endpoint(NotifyTable(url=server.url + form)).send(message())).problem
    [mail] = server.taken
    assert mail["Bcc"] is None and mail["X-Rackward-Id"] == "abc123" and "<!channel>" in mail["Subject"]
    body = mail.get_body(("html", "plain"))
    assert body.get_content_subtype() == ("html" if form else "plain") and LINK in body.get_content()
    assert ("<b>" in body.get_content()) != bool(form)


async def test_the_file_is_read_again_and_a_failure_is_told_without_the_url(tmp_path):
    endpoint = Endpoint(NotifyTable(url_file=str(tmp_path / "url")))
    assert "cannot be read (No such file" in (await endpoint.check()).problem
    with listening(Webhook()) as hook:
        (tmp_path / "url").write_text(f"{hook.url}&optional=yes&retry=3\n")
        hook.status = 403
        assert (await endpoint.send(message())).problem == "the service answered with HTTP status 403"
        assert [each["path"] for each in hook.tried] == [f"/{SECRET}"]
    (tmp_path / "url").write_text(hook.url + "x" * MAX_URL)
    assert "longer than 8,192 bytes" in (await endpoint.check()).problem


@pytest.mark.parametrize(("query", "taken"), [("", True), ("?rto=0.2", False)])
async def test_a_slow_answer_counts_unless_the_url_sets_a_time_out(query, taken):
    with listening(Webhook()) as hook:
        hook.answers.clear()
        sending = asyncio.create_task(
            Endpoint(NotifyTable(url=hook.url.partition("?")[0] + query)).send(message())
        )
        await eventually(lambda: hook.tried)
        await asyncio.wait([sending], timeout=5)  # Apprise's own time-out is 4 s
        hook.answers.set()
        assert (not (await sending).problem) == taken


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_url_file_may_have_a_byte_order_mark(request_to, tmp_path, encoding):
    (tmp_path / "url").write_text(f"{SLACK}\r\n", encoding)
    assert carry_out(Order("", str(tmp_path / "url"), None)).service == "Slack"


@pytest.mark.parametrize("gap", [",", ", ", " ", ";"])
def test_two_urls_in_one_are_refused(request_to, gap):
    assert "several URLs" in carry_out(Order(f"json://a.invalid/x{gap}json://b.invalid/y", "", None)).problem
    assert not carry_out(Order("pagerduty://key@api?click=https://a.invalid/x,y", "", None)).problem


@pytest.mark.parametrize("table", ["notify", "classes", "rules", "progress"])
def test_a_top_level_key_below_a_table_is_told_to_move_up(table):
    with pytest.raises(InputError, match="console_url does not belong here: put it at the top"):
        parse_config(Table({table: [{"console_url": "https://a.invalid/"}]}, "config"))


@pytest.mark.parametrize(("cluster", "flag"), [("default", ""), ("prod", " --cluster prod")])
def test_each_command_names_the_cluster(cluster, flag):
    words = dict.fromkeys(("subject", "title", "happened", "affects", "done", "id", "link"), "x")
    name = "-- '-`rackward x'"
    item = Item(
        kind="job_lost", since=0, todo="`rackward node return`", command=f"rackward explain {name}", **words
    )
    lines = compose(Batch(("a",)), [item], cluster, "", [""]).lines
    assert lines[-2:] == [f"To do: `rackward node return{flag}`", f"Command: rackward explain{flag} {name}"]


def test_a_summary_has_cleared_only_if_each_of_its_items_has():
    words = dict.fromkeys(("subject", "happened", "affects", "done", "id", "link", "command"), "x")
    items = [Item(kind="rack_incident", since=0, title=name, todo="Check it.", **words) for name in "ab"]
    mixed = compose(Batch(("a", "b")), items, "default", "", [CLEARED, "Still out of service: b01."]).lines
    assert "b01" in mixed[0] and mixed[1] == "To do: Check it." and mixed[-1] == f"a. {CLEARED}"
    over = compose(Batch(("a", "b")), items, "default", "", [CLEARED] * 2).lines
    assert (over[0], over[2]) == (CLEARED, "To do: Nothing.")


@pytest.mark.full
async def test_a_try_ends_though_the_url_asks_for_more_time():
    with listening(Webhook()) as hook:
        hook.answers.clear()
        assert (
            await Endpoint(NotifyTable(url=hook.url)).send(message())
        ).problem == "it took longer than 30 s"
