"""The Job, Incidents, Incident, Node and Trends views in a real Chromium, each live and saved."""

import json
import re
from contextlib import contextmanager

import pytest
from selenium.webdriver import ActionChains, Keys

from rackward.events import facts as f
from rackward.events.jobs import Terms
from rackward.events.progress import Culprit, Evidence, StepAt
from rackward.events.settings import Settings, ValidationSettings
from support.browser import chromium
from support.cli import Cli
from support.console_views import HOWS, drawn, is_sound, marks, page_of
from support.recording import Recording, exported, incidents
from support.scenario import span

HOUR = 3600
ODD = "<img src=x onerror=alert(1)>/%?"


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def a_day():
    """A fault that hits nothing, then a swap, a swap that takes a lent spare back, and a slice move."""
    fleet = Recording("a b c d", delay=10)
    fleet.submit("llm", 32, restart_safe=True, checkpoint_interval=1800)
    fleet.running("tune", 17, "d")
    fleet.running("filler", 18, "c")
    fleet.wait(HOUR)
    fleet.fail("d18")
    fleet.wait(HOUR)
    fleet.tell(f.SignalRaised("a03", "xid-79", "fatal", ODD), by="agent")
    fleet.wait(HOUR)
    fleet.running("blink", 2, "b", restart_safe=True, duration=5)
    fleet.wait(HOUR)
    fleet.running(ODD, 2, "b", restart_safe=True)
    fleet.running("eval", 1, "a", restart_safe=True)
    fleet.fail("a07")
    fleet.wait(6 * HOUR)
    fleet.finish("filler")
    fleet.wait(HOUR)
    fleet.cancel("eval")
    fleet.fail("a09")
    fleet.wait(HOUR)
    fleet.submit("moe", 32)
    fleet.wait(HOUR)
    fleet.bring_back("d18")
    return fleet


class Day:
    def __init__(self, cli, log, page):
        self.cli, self.page = cli, page
        self.printed = json.loads(cli.run("incidents", "--log", log, "--all", "--json").stdout)
        self.of = {each["nodes"][0]: each for each in self.printed["incidents"]}

    def incident(self, node):
        return f"#/incident/{self.of[node]['id']}"


@pytest.fixture(scope="module", params=HOWS)
def day(request, tmp_path_factory, nats_binary):
    cli = Cli(tmp_path_factory.mktemp("day"), nats_binary)
    log = exported(cli.home / "log.jsonl", a_day().entries)
    with page_of(cli, request.param, "--log", log) as page:
        yield Day(cli, log, page)


@pytest.fixture(params=HOWS)
def visit(request, cli, browser):
    @contextmanager
    def visiting(fleet, fragment, **looks):
        log = exported(cli.home / "log.jsonl", fleet.entries)
        with page_of(cli, request.param, "--log", log) as page, browser.visiting(page, fragment, **looks):
            browser.until(lambda: not browser.all("#notices *"))
            browser.go(fragment)
            yield

    return visiting


def rows(browser, name):
    script = """return [...document.querySelectorAll(`[data-table=${arguments[0]}] tbody tr`)].map((row) =>
        Object.fromEntries([...row.cells].map((cell) => [cell.dataset.title, cell.innerText.trim()])))"""
    return browser.execute_script(script, name)


def figure(browser, name):
    return dict(zip(browser.texts(".figures dt"), browser.texts(".figures .value"), strict=True))[name]


def reading(browser, plot):
    return browser.texts(f"[data-plot={plot}] figcaption")[0]


# Incidents


def test_the_costliest_incident_is_first_and_a_key_sorts_by_another_column(day, browser):
    by_cost = sorted(day.of.values(), key=lambda each: -each["lost_gpu_hours"])
    in_time = [each["id"] for each in day.printed["incidents"]]
    with browser.visiting(day.page, "#/incidents"):
        assert [row["Incident"] for row in rows(browser, "incidents")] == [each["id"] for each in by_cost]
        assert by_cost[0]["id"] != in_time[-1] and by_cost[0]["id"] != in_time[0]
        scrolling = """return [...document.querySelectorAll("main *")]
            .filter((each) => /auto|scroll/.test(getComputedStyle(each).overflow)).length"""
        assert browser.execute_script(scrolling) == 0

        browser.all("th button")[1].send_keys(Keys.ENTER)

        browser.sees("th[aria-sort]", "Began")
        assert [row["Incident"] for row in rows(browser, "incidents")] == in_time
        assert browser.switch_to.active_element.text == "Began"


def test_incidents_have_the_commands_ids_and_gpu_hours_and_add_up_to_the_headline(day, browser):
    with browser.visiting(day.page, "#/incidents"):
        for title, key in (("GPU-hours lost", "lost_gpu_hours"), ("GPU-hours out", "down_gpu_hours")):
            shown = {row["Incident"]: row[title] for row in rows(browser, "incidents")}
            assert shown == {each["id"]: f"{each[key]:,.1f}" for each in day.of.values()}
            assert figure(browser, title) == f"{day.printed['totals'][key]:,.1f}"
            total = sum(float(each.replace(",", "")) for each in shown.values())
            assert total == pytest.approx(day.printed["totals"][key], abs=0.05 * len(shown))


# An incident


def test_an_incident_opens_on_its_rack_just_before_the_fault_at_it_and_after_the_repair(day, browser):
    with browser.visiting(day.page, day.incident("a03")):
        phases = ("before", "at", "after")
        assert [drawn(browser, phase, "a03") for phase in phases] == ["llm", "failed", "failed"]
        assert [drawn(browser, phase, "a17") for phase in phases] == ["spare", "spare", "llm"]
        assert len({each.location["y"] for each in browser.all(".phase")}) == 1
        browser.sees(".points", ODD)
        assert not browser.all("img")


def test_the_node_the_job_and_the_replacement_are_marked_and_the_repair_is_named(day, browser):
    with browser.visiting(day.page, day.incident("a03")):
        assert marks(browser, "at") == {"a03": "failed"}
        assert marks(browser, "after") == {"a03": "failed", "a17": "replacement"}
        assert figure(browser, "Repair") == "swap"
        browser.sees(".repair", "Swap llm left a03 for a17")

        browser.go(day.incident("a09"))
        assert figure(browser, "Repair") == "move"
        assert marks(browser, "after") == {"a09": "failed"} | dict.fromkeys(span("c", 2, 17), "new")
        browser.sees(".repair", "for c[02-17]")

        browser.go(day.incident("d18"))
        browser.sees(".facts", "no job was hit")


def test_each_job_of_an_incident_has_its_own_time(day, browser):
    with browser.visiting(day.page, day.incident("a07")):
        down = {row["Job"]: (row["Part"], row["Down for"]) for row in rows(browser, "hits")}
        assert down["eval"] == ("gave way", "6.1 h") and figure(browser, "Longest down") == "6.1 h"
        assert down["llm"][0] == "lost a node" and down["llm"][1].endswith((" s", " min"))


def test_each_step_of_the_timeline_leads_to_its_moment(day, browser):
    steps = [f"#/?at={step['seq']}" for step in day.of["a03"]["timeline"]]
    with browser.visiting(day.page, day.incident("a03")):
        links = browser.all("[data-table=timeline] a")
        assert [each.get_dom_attribute("href") for each in links] == steps
        links[-1].send_keys(Keys.ENTER)
        browser.until(lambda: browser.fragment == steps[-1] and not browser.all(".phases"))


def test_a_search_that_is_left_over_changes_nothing_in_an_incident(day, browser):
    looks = """return [...document.querySelectorAll(".phases *")]
        .map((each) => `${each.getAttribute("class")} ${getComputedStyle(each).opacity}`)"""
    with browser.visiting(day.page, day.incident("a03")):
        plain = browser.execute_script(looks)
        browser.go("#/")
        browser.one("#find").send_keys("tune")
        browser.sees("#found", "tune")
        browser.go(day.incident("a03"))
        assert browser.execute_script(looks) == plain != []


def shrink():
    fleet = Recording("a b c")
    fleet.submit("llm", 48, Terms(carries_on=True), slice=16, min_nodes=16)
    for node in span("a", 1, 3):
        fleet.wait(HOUR)
        fleet.break_nodes(node)
    return fleet


def requeue():
    fleet = Recording("a", repair="requeue", delay=10)
    fleet.submit("llm", 16, Terms(repair="requeue"), restart_safe=True)
    fleet.wait(HOUR)
    fleet.fail("a03")
    return fleet


def rack():
    fleet = Recording("a b", breaker=1.0, delay=10)
    fleet.running("llm", 16, "a")
    fleet.wait(HOUR)
    fleet.break_nodes(*span("a", 1, 18))
    return fleet


def switch():
    fleet = Recording("a b c d e f g", delay=10, breaker=1.0)
    fleet.running("llm", 32, "a b")
    fleet.wait(HOUR)
    for node in (f"{rack}{number:02}" for number in (1, 2) for rack in "abcde"):
        fleet.tell(f.SignalRaised(node, "link", "fatal", "mlx5_0 is down", fabric="network"), by="agent")
        fleet.wait(1)
    return fleet


def broken_test():
    fleet = Recording("a b", settings=Settings(validation=ValidationSettings(spares_every=0)))
    for node in ("a01", "a02", None):
        if node:
            fleet.tell(f.ValidationRequested(node))
        fleet.wait(600)
        running = next(iter(fleet.cluster.ledger.tests))
        fleet.tell(f.ValidationFinished(running, "failed", "nccl: 12 GB/s"), by="validation")
    return fleet


def silent_job():
    fleet = Recording("a")
    fleet.fleet.tell_steps = lambda job, now: None
    fleet.running("llm", 16, "a", restart_safe=True)
    fleet.wait(1000)
    fleet.tell(f.ProgressSeen("llm", StepAt(1000, 0), first=StepAt(1, 999), step_time=1))
    fleet.wait(600)
    return fleet


def hang():
    fleet = silent_job()
    evidence = Evidence(Culprit(2, "a03", "behind"), "llm.hang")
    fleet.tell(f.JobStalled("llm", 600, passed="learned", evidence=evidence))
    fleet.crash("llm")
    return fleet


@pytest.mark.parametrize(
    ("play", "kind", "node", "selector", "words"),
    [
        (shrink, "fault", "a03", ".repair", "Shrink llm"),
        (requeue, "fault", "a03", ".repair", "Requeue llm left a03 for a17"),
        (rack, "rack", "a18", "h1", "18 nodes of a failed together"),
        (switch, "switch", "a01", ".phases-foot button", "Show all"),
        (broken_test, "test", "a01", "h1", "The site's test was broken"),
        (hang, "hang", "a03", ".points", "llm.hang"),
    ],
)
def test_every_kind_of_incident_and_repair_is_drawn(visit, browser, play, kind, node, selector, words):
    fleet = play()
    fleet.wait(600)
    last = incidents(fleet)[-1]
    assert last.kind == kind
    with visit(fleet, f"#/incident/{last.id}", width=390):
        browser.sees(selector, words)
        assert node in marks(browser, "at") and is_sound(browser)


def test_a_fault_that_nothing_has_repaired_says_so(visit, browser):
    fleet = Recording("a")
    fleet.running("llm", 16, "a")
    fleet.break_nodes("a01", "a02", "a03")
    with visit(fleet, f"#/incident/{incidents(fleet)[-1].id}"):
        browser.sees("h1", "a03 failed")
        assert figure(browser, "Repair") == "none yet" and not browser.all(".repair")


def test_a_hang_says_what_its_times_include_and_is_at_the_top_of_its_culprits_page(visit, browser):
    fleet = silent_job()
    fleet.tell(f.JobStalled("llm", 600, evidence=Evidence(Culprit(2, "a03", "stopped", hard=True), "x")))
    fleet.wait(300)
    fleet.tell(f.ProgressSeen("llm", StepAt(1002, 0), first=StepAt(1001, 1), step_time=1))
    with visit(fleet, f"#/incident/{incidents(fleet)[-1].id}"):
        assert (figure(browser, "Restarted after"), figure(browser, "Down for")) == ("10 min", "15 min")
        browser.sees(".figures", "without the job's start-up")
        browser.sees(".figures", "with its start-up")
        browser.go("#/trends")
        assert figure(browser, "Median time to restart") == "10 min"
        browser.go("#/node/a03")
        browser.sees("#blame", "blamed for a hang")
        assert figure(browser, "Hangs") == "1" and "no fault" not in browser.one("main").text
        assert is_sound(browser)
        browser.go("#/node/a04")
        assert not browser.all("#blame")


def test_a_node_says_which_job_is_kept_off_it(visit, browser):
    fleet = Recording("a")
    fleet.running("llm", 4, "a", restart_safe=True)
    fleet.tell(f.JobStalled("llm", 0.0, evidence=Evidence(Culprit(2, "a03", "stopped", hard=True), "x")))
    fleet.wait(60)
    with visit(fleet, "#/node/a03"):
        browser.sees("#blame", "llm is kept off this node until 1970-01-12 14:4")


# A job


def test_a_job_of_five_seconds_has_its_nodes_and_times(day, browser):
    with browser.visiting(day.page, "#/job/blink"):
        browser.sees(".heading .badge", "finished")
        assert browser.texts("[data-plot=places] .plot-side text") == ["b17", "b18", "state"]
        [ran] = [row for row in rows(browser, "stints") if row["State"] == "running"]
        assert (ran["From"], ran["For"], ran["Nodes"]) == ("1970-01-12 16:47:10", "5 s", "2")
        assert reading(browser, "places").endswith("running for 5 s on b[17-18]")
        assert "in b" in browser.texts(".figures dd")


def test_a_job_shows_its_repairs_its_steps_and_where_its_time_went(day, browser):
    with browser.visiting(day.page, "#/job/llm"):
        assert browser.texts("[data-plot=places] .plot-side text") == ["a", "b", "c", "state"]
        browser.sees("[data-table=stints]", "got c[02-17]")
        hit = [day.of[node]["id"] for node in ("a09", "a07", "a03")]
        assert [row["Incident"] for row in rows(browser, "job-incidents")] == hit
        assert browser.texts("[data-class=productive] .n")[-1] == figure(browser, "Goodput")
        assert "step" in reading(browser, "steps") and browser.all("[data-plot=steps] .plot-mark")
        browser.sees(".command code", "rackward explain")
        browser.one("#plot-places").send_keys(Keys.LEFT * 12)  # past changes that share their time
        assert reading(browser, "places").startswith("1970-01-12 13:46:40 · starting")


def test_a_queued_job_says_why_it_waits_as_explain_does(day, browser):
    said = day.cli.run("explain", "moe", "--log", "log.jsonl").stdout
    with browser.visiting(day.page, "#/job/moe"):
        browser.sees("h2", "Why it waits")
        [why] = browser.texts(".lead")
        assert len(why) > 20 and why in " ".join(said.split())


@pytest.mark.full
def test_a_job_of_2048_nodes_fits_a_screen(visit, browser):
    fleet = Recording(" ".join(f"r{number:03}-n" for number in range(128)))
    fleet.submit("llm", 2048)
    fleet.wait(HOUR)
    fleet.fail("r077-n03")
    fleet.wait(HOUR)
    with visit(fleet, "#/job/llm"):
        assert browser.texts("[data-plot=places] .plot-side text") == ["127 racks", "r077-n", "state"]
        assert "2,048 nodes in 128 racks" in reading(browser, "places")
        browser.sees("[data-table=stints]", "got r077-n17")
        assert len(browser.one("main").text) < 5000


def test_a_users_text_stays_text_and_leads_to_its_job(day, browser):
    with browser.visiting(day.page, "#/node/b17"):
        browser.one("[data-table=stays] a").click()
        browser.sees("h1", f"Job {ODD}")
        assert not browser.all("img")


@pytest.mark.parametrize("kind", ["job", "node", "incident"])
def test_an_unknown_name_is_said_to_be_unknown(day, browser, kind):
    with browser.visiting(day.page, f"#/{kind}/%3Cb%3Enone", allow=("404",)):
        browser.sees("main", f"This log has no {kind} named <b>none")


# A node


def test_a_failed_node_shows_why_its_signal_its_risk_and_what_to_run(day, browser):
    with browser.visiting(day.page, "#/node/a03"):
        browser.sees(".heading .badge", "failed")
        browser.sees(".lead", "xid-79")
        [signal] = rows(browser, "signals")
        assert (signal["Severity"], signal["Signal"]) == ("fatal", f"xid-79\n{ODD}")
        assert 0.9 < float(figure(browser, "Risk")) <= 1
        assert [row["Job"] for row in rows(browser, "stays")] == ["llm"]
        assert [row["Incident"] for row in rows(browser, "node-incidents")] == [day.of["a03"]["id"]]
        [line] = browser.texts(".command code")
        assert re.fullmatch(r"rackward node history --log \S*log.jsonl a03", line)
        assert "rackward node return" not in browser.one("main").text


def test_a_node_shows_its_tests(visit, browser):
    with visit(broken_test(), "#/node/a01"):
        [test] = rows(browser, "tests")
        assert test["Result"] == "failed" and "nccl: 12 GB/s" in test["Tested"]


# Trends


def test_with_no_fragmentation_no_rack_is_the_worst(visit, browser):
    with visit(requeue(), "#/trends"):
        browser.sees("main", "No rack had nodes stranded")
        assert "worst" not in browser.one("main").get_attribute("textContent")


def test_only_a_rack_with_stranded_nodes_is_among_the_worst(visit, browser):
    fleet = Recording("a b c")
    for name, nodes in (("a", 8), ("b", 10), ("c", 18)):
        fleet.running(name, nodes, name)
    fleet.submit("wide", 16)
    fleet.wait(HOUR)
    fleet.cancel("wide")
    with visit(fleet, "#/trends"):
        shown = [(row["Rack"], row["Share"]) for row in rows(browser, "stranded")]
        assert shown == [("a", "55.6%"), ("b", "44.4%")]
        assert len(browser.all("[data-table=stranded] .plot-bar")) == 2


def test_the_axes_have_round_ticks(day, browser):
    with browser.visiting(day.page, "#/trends"):
        ticks = browser.texts("[data-plot=occupancy] .plot-tick")
        assert ticks == ["14:00", "16:00", "18:00", "20:00", "22:00", "Jan 13", "02:00"]
        assert browser.texts("[data-plot=occupancy] .plot-side text") == [f"{n}%" for n in range(0, 101, 20)]
        assert browser.texts("[data-plot=down] .plot-side text") == ["0", "1", "2", "3", "4"]


def test_a_plot_gives_the_value_at_a_point_by_key_mouse_and_finger(day, browser):
    with browser.visiting(day.page, "#/trends"):
        area = browser.one("#plot-down")
        area.send_keys(Keys.HOME)
        assert re.fullmatch(r"1970-01-12 13:46:40, for .* · failed nodes: 0", reading(browser, "down"))
        assert area.get_attribute("aria-valuetext") == reading(browser, "down")

        ActionChains(browser, duration=0).move_to_element(area).perform()
        assert reading(browser, "down").endswith("failed nodes: 3")

        box = browser.execute_script("return arguments[0].getBoundingClientRect().toJSON()", area)
        finger = {"x": box["left"] + 0.9 * box["width"], "y": box["top"] + 50}
        for step, points in (("touchStart", [finger]), ("touchEnd", [])):
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": step, "touchPoints": points})
        browser.sees("[data-plot=down] figcaption", "failed nodes: 4")


# All of them


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_nothing_is_cut_or_off_the_screen_of_a_phone(day, browser, scheme):
    outside = """return [...document.querySelectorAll("main :is(td, dd, h1, .lead, code, figcaption)")]
        .filter((each) => each.checkVisibility())
        .filter((each) => each.getBoundingClientRect().right > 390 || each.scrollWidth > each.clientWidth + 1)
        .map((each) => each.textContent)"""
    with browser.visiting(day.page, width=390, scheme=scheme):
        for fragment in ("#/job/llm", "#/incidents", day.incident("a07"), "#/node/a03", "#/trends"):
            browser.go(fragment)
            assert is_sound(browser) and browser.execute_script(outside) == []


def test_a_live_view_follows_the_log_and_keeps_focus_scroll_and_the_point_that_is_read(cli, browser):
    with cli.up("--racks", 2), page_of(cli, "live") as page:
        cli.run("submit", "llm", "--nodes", 16)
        with browser.visiting(page, "#/job/llm", width=390, allow=("404",)):
            browser.sees(".heading .badge", "running")
            area = browser.one("#plot-places")
            area.send_keys(Keys.HOME)
            point, node = reading(browser, "places"), browser.texts(".plot-side text")[0]
            browser.execute_script("scrollTo(0, 40)")

            cli.run("node", "fail", node)

            browser.sees("[data-table=job-incidents]", f"{node} failed")
            assert browser.switch_to.active_element == area and reading(browser, "places") == point
            assert browser.execute_script("return scrollY") == 40
            for fragment, other in (("#/incidents", "r002-n17"), ("#/node/r002-n18", "r002-n18")):
                browser.go(fragment)
                cli.run("node", "fail", other, "--reason", f"{other} smokes")
                browser.sees("main", f"{other} smokes")
