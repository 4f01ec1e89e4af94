"""The page's frame and its Fleet view, in Chromium."""

from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import pytest
from selenium.webdriver import ActionChains, Keys

from rackward.analysis.text import plain
from rackward.console.documents import TIMES_IN_BLOCK
from rackward.console.rack_view import view_of
from rackward.events import facts as f
from rackward.events.times import format_time, rough_duration
from rackward.files.hostlist import expand
from rackward.state.cluster import Cluster
from rackward.state.fold.entries import fold
from support.browser import chromium
from support.console_views import HOWS, page_of
from support.recording import Recording, eventful, exported

NAMES = (
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(2)//",
    "__proto__",
    "a/b#c?d=%41",
    "\x1b[31mred\u202e",
    "long" * 30,
)
UNREACHED = ("ERR_CONNECTION", "ERR_EMPTY_RESPONSE")
full = pytest.mark.full


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(cli, browser):
    @contextmanager
    def visiting(entries, fragment="", form="saved", **options):
        with page_for(cli, entries, form) as page, browser.visiting(page, fragment, **options):
            browser.until(lambda: "Reading" not in browser.one("#connection").text)
            yield page

    return visiting


def page_for(cli, entries, form="saved"):
    return page_of(cli, form, "--log", exported(cli.home / "log.jsonl", entries))


@contextmanager
def served(cli):
    """The console of the cluster that is up. When it is started again, it has the same address."""
    with cli.started("console", "--url-file", "kept-url") as running:
        running.wait_for_output("kept-url")
        yield (cli.home / "kept-url").read_text().strip()


def one_fault(*names):
    fleet = Recording("a b")
    fleet.wait(60)
    for name in names:
        fleet.running(name, 2, "b")
    fleet.wait(60)
    fleet.fail("b01")
    fleet.wait(600)
    fleet.bring_back("b01")
    return fleet


def tile(rack):
    return f'.tile[data-rack="{rack}"]'


def said_of(browser, rack):
    return browser.one(tile(rack)).get_attribute("aria-label")


def find(browser, text):
    browser.press(Keys.ESCAPE, "/", text)
    browser.until(lambda: browser.all("#found [id]") or "has this name" in browser.one("#found").text)
    return browser.texts("#found b")


@pytest.mark.parametrize("form", HOWS)
def test_a_fault_is_reached_by_keyboard_and_its_moment_has_an_address(visit, browser, form):
    with visit(one_fault("llm").entries, form=form):
        assert "failed" not in said_of(browser, "b")
        browser.one("#slider").send_keys(Keys.SHIFT, Keys.LEFT)
        browser.until(lambda: "1 failed" in said_of(browser, "b"))
        commit = browser.one("#commit").text
        assert browser.fragment == f"#/?at={commit.split()[1]}" and "token" not in browser.current_url
        browser.refresh()
        browser.sees("#commit", commit)
        browser.one("#live").send_keys(Keys.TAB)
        browser.press(Keys.RIGHT, Keys.ENTER)
        browser.sees("h1", "Rack b")
        assert browser.one("#commit").text == commit
        assert browser.one("a.node").get_attribute("aria-label").startswith("b01: failed")
        browser.one("#live").send_keys(Keys.ENTER)
        browser.until(lambda: "failed" not in browser.one(".rack").text)
        assert browser.fragment == "#/rack/b"


@full
@pytest.mark.parametrize("form", HOWS)
def test_every_commit_is_drawn_as_the_log_has_it(visit, browser, form):
    entries, cluster, expected = eventful().entries, Cluster(), []
    for entry in entries:
        fold(cluster, entry)
        expected.append({rack: view_of(cluster, rack).cells for rack in cluster.racks})
    script = """const [seqs, done] = arguments, seen = [];
        for (const at of seqs) {
          await setQuery({ at });
          const tiles = [...document.querySelectorAll(".tile")];
          seen.push(Object.fromEntries(tiles.map((tile) => [tile.dataset.rack, tile.from[0].cells])));
        }
        done(seen);"""
    with visit(entries, form=form):
        assert browser.execute_async_script(script, [entry.seq for entry in entries]) == expected
        browser.go("#/?at=0")
        browser.one("#slider").send_keys(Keys.RIGHT)
        browser.until(lambda: browser.fragment != "#/?at=0")
        browser.press(Keys.RIGHT * len(entries))  # more than there are changes, so the last find the end
        browser.until(lambda: browser.fragment == "#/")


@full
def test_every_commit_has_its_own_time_and_is_reached_by_it(visit, browser):
    fleet = one_fault("llm")
    while len(fleet.entries) < TIMES_IN_BLOCK + 3:
        fleet.wait(1)
        fleet.tell(f.NodeChecked("a01", "agent"))  # which changes nothing on the map
    last = {entry.at: entry.seq for entry in fleet.entries}
    with visit(fleet.entries):
        for entry in (*fleet.entries[:12], *fleet.entries[-6:]):
            browser.go(f"#/?at={entry.seq}")
            assert browser.one("#time").get_attribute("value") == format_time(entry.at)[:19].replace("T", " ")
            browser.go(f"#/?at={format_time(entry.at)}")
            assert browser.one("#commit").text == f"commit {last[entry.at]}"


@full
def test_the_past_is_marked_and_no_figure_of_the_present_passes_for_its_own(visit, browser):
    fleet = one_fault("llm")
    fleet.pause()
    with visit(fleet.entries, form="live"):
        browser.sees("#halted", "is paused")
        assert browser.texts(".figures .value")[5] == "1" and not browser.all(".in-the-past")
        top = browser.one("#slider").location
        browser.go("#/?at=3")
        assert browser.one("#connection").text.startswith("Past: ") and browser.all("body.in-the-past")
        assert browser.one("#slider").location == top
        browser.until(lambda: browser.texts(".figures .value")[::5] == ["\N{EN DASH}", "0"])
        assert "Needs a person at the end of the log" in browser.texts(".of-the-present h2")
        assert browser.one("#halted").text.startswith("As it is at the end of the log")
        seq = int(float(browser.execute_script("return clock.incidents[0].id")))
        for at, count in ((seq - 1, "0"), (seq, "1")):  # which share a time
            browser.go(f"#/?at={at}")
            assert browser.texts(".figures .value")[5] == count
        browser.go("#/rack/b?at=3")
        assert browser.one("#connection").text.startswith("Past: ")
        browser.go("#/incidents")
        assert browser.one("#connection").text == "Recorded log" and not browser.all(".in-the-past")


@full
def test_a_job_that_is_down_has_its_deadline_in_sight(visit, browser):
    fleet = Recording("a")
    fleet.submit("llm", 16, slice=16)
    fleet.fail("a01", "a02", "a03")
    with visit(fleet.entries):
        browser.sees(".need.bad .deadline", "Unless it is repaired by")
        browser.sees("#warnings", "no spare: a")
        assert not browser.all(".calm")


@full
def test_host_lists_and_an_incidents_number_are_found(visit, browser):
    with visit(one_fault("llm").entries):
        for hosts in ("b[01-03]", "a[09-10,18],b02", "a01,b01", "a[0-1][1-2]"):
            assert sorted(find(browser, hosts)) == sorted(expand(hosts))
        assert find(browser, "b[1-3]") == find(browser, "b[") == []
        assert len(find(browser, "a[01-99999999999]")) == 12
        [row] = browser.execute_async_script("get('incidents').then(arguments[0])")["rows"]
        number = row["id"].partition(".")[0]
        assert find(browser, number)[0] == row["headline"]
        browser.go(f"#/incident/{number}")
        assert row["headline"].lower() in browser.one("h1").text.lower()
        browser.go("#/incident/99999")
        browser.sees("h1", "No such incident")


@full
def test_a_step_crosses_from_one_chunk_of_the_tape_to_the_next(visit, browser):
    fleet = Recording("a")
    for number in range(100):
        fleet.submit(name := f"{number:x>100}", 1)
        fleet.cancel(name)
    with visit(fleet.entries):
        seam = browser.execute_async_script("get('tape').then(arguments[0])")["chunks"][1]["seq"]
        browser.go(f"#/?at={seam}")
        pictures = [said_of(browser, "a") + browser.one(".fleet .rest").text]
        for key in (Keys.RIGHT, Keys.LEFT, Keys.LEFT, Keys.RIGHT):
            before = browser.one("#commit").text
            browser.one("#slider").send_keys(key)
            browser.until(lambda before=before: browser.one("#commit").text != before)
            pictures.append(said_of(browser, "a") + browser.one(".fleet .rest").text)
        assert browser.fragment == f"#/?at={seam}"
        assert pictures[0] == pictures[2] == pictures[4] and len(set(pictures)) > 1


@full
def test_a_time_is_typed_dragged_to_or_linked_to(visit, browser):
    fleet = one_fault("llm")
    during = format_time(fleet.world.now - 300)[:19]
    with visit(fleet.entries, f"#/?at={during}Z"):
        assert "1 failed" in said_of(browser, "b")
        assert browser.one("#time").get_attribute("value") == during.replace("T", " ")
        for typed, failed in (("11m", False), (during[11:], True), ("", False)):
            browser.one("#time").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, typed, Keys.ENTER)
            browser.until(lambda failed=failed: ("failed" in said_of(browser, "b")) == failed)
        browser.one("#time").send_keys("2027-02-30", Keys.ENTER)
        browser.until(lambda: "Write a time" in browser.one("#time").get_attribute("validationMessage"))
        assert browser.fragment == "#/"
        browser.one("#slider").click()
        browser.until(lambda: "1 failed" in said_of(browser, "b"))
        for at, problem in (("soon", "Write a time"), ("99999", "The log ends before")):
            browser.go(f"#/?at={at}")
            browser.sees(".time .notice", problem)
        browser.one(".marks i").click()
        browser.until(lambda: "1 failed" in said_of(browser, "b"))


@full
@pytest.mark.parametrize("form", HOWS)
def test_odd_names_stay_text_and_lead_to_their_jobs(visit, browser, form):
    fleet = Recording({"__proto__": 18, "<b>/?#": 18})
    for name in NAMES:
        fleet.submit(f"{name}#1", 2)
    with visit(fleet.entries, form=form, width=390):
        links = [link.get_attribute("hash") for link in browser.all("#running a")]
        assert len(links) == len(NAMES) and not browser.overflows()
        titles = []
        for link in links:
            browser.go(link)
            titles += browser.texts("h1")
        assert all(any(plain(name) in title for title in titles) for name in NAMES)
        for rack in fleet.cluster.racks:
            assert find(browser, rack) == [rack]
            browser.press(Keys.ENTER)
            browser.sees("h1", f"Rack {rack}")
            assert browser.one("a.node").get_attribute("hash") == f"#/node/{quote(rack, safe='')}01"
        assert not browser.all("img, main script")


@full
def test_an_exact_name_wins_and_the_search_leaves_nothing_behind(visit, browser):
    with visit(one_fault("s860", "s86", "s861").entries):
        assert sorted(find(browser, "s8")) == ["s86", "s860", "s861"]
        assert find(browser, "nothing") == []
        assert find(browser, "b01")[0] == "b01"
        assert browser.texts("#found .kind") == ["node", "incident"]
        browser.press(Keys.DOWN, Keys.ENTER)
        browser.until(lambda: browser.fragment.startswith("#/incident/"))
        assert find(browser, "S86") == ["s86"]
        browser.press(Keys.ENTER)
        browser.until(lambda: browser.fragment == "#/job/s86")
        assert browser.one("#find").get_attribute("value") == "" and not browser.one("#found").is_displayed()


@full
def test_host_lists_are_true_and_text_is_as_the_commands_print_it(visit, browser):
    lists = (
        ["hpc-69", "hpc-9"],
        ["n08", "n09", "n10", "n9", "n100", "n99", "n"],
        ["r1n1-ib", "r1n2-ib", "x"],
    )
    seconds = (0, 0.02, 0.5, 9.96, 59.6, 150, 3570, 86_400, 200_000)
    with visit(one_fault("llm").entries, "#/rack/b"):
        shown = browser.texts("[data-table=rack] td:first-child")
        assert sorted(node for hosts in shown for node in expand(hosts)) == [f"b{n:02}" for n in range(1, 19)]

        def formatted(how, values):
            return browser.execute_script(f"return arguments[0].map(fmt.{how})", values)

        assert [sorted(expand(hosts)) for hosts in formatted("hosts", lists)] == list(map(sorted, lists))
        assert formatted("duration", seconds) == list(map(rough_duration, seconds))
        assert formatted("plain", NAMES) == list(map(plain, NAMES))


@full
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_shows_everything_and_no_two_states_differ_by_colour_alone(visit, browser, scheme):
    cut = "return [...document.querySelectorAll('dd, #time')].filter((e) => e.scrollWidth > e.clientWidth)"
    shapes = "return [...CELLS.values()].map((cell) => Object.values(cell.shapes).join())"
    with visit(eventful().entries, width=390, scheme=scheme):
        for fragment in ("#/", "#/?at=9", "#/rack/a"):
            browser.go(fragment)
            assert not browser.overflows() and browser.execute_script(cut) == []
            assert browser.one("#find").is_displayed()
        outlines = browser.execute_script(shapes)
        # An idle node is a job's square, but only just darker than the page.
        assert len(set(outlines)) == len(outlines) - 1
        red = int(browser.one("body").value_of_css_property("background-color")[5:].split(",")[0])
        assert (red < 128) == (scheme == "dark")


@full
def test_the_pointer_names_a_node_and_outlines_its_job_in_every_rack(visit, browser):
    with visit(eventful().entries):
        ActionChains(browser).move_to_element_with_offset(browser.one(f"{tile('b')} svg"), 5, 0).perform()
        browser.sees(".tip", "b10: llm")
        assert len(browser.all(".lit")) == 2


@full
def test_what_needs_a_person_has_a_command_to_copy(visit, browser):
    fleet = Recording("a b")
    fleet.break_nodes("a01")
    fleet.wait(7200)
    fleet.submit("first", 16)
    fleet.submit("big", 32)
    with visit(fleet.entries, form="live"):
        browser.sees("#queue", "big")
        assert browser.title == "(1) Fleet · Rackward"
        line = browser.one(".need .command code").text
        browser.one(".need .command button").send_keys(Keys.ENTER)
        browser.sees("#spoken", "Copied")
        browser.one("#find").send_keys(Keys.CONTROL, "v")
        assert browser.one("#find").get_attribute("value") == line and "a01" in line


@full
@pytest.mark.parametrize("commits", [1, 2, 3, 6])
def test_a_tiny_log_gives_a_sensible_page(visit, browser, commits):
    with visit(eventful().entries[:commits]):
        text = browser.one("main").text
        assert "no racks yet" in text or browser.all(tile("a"))
        assert not any(word in text for word in ("NaN", "undefined", "null"))


@full
def test_a_saved_page_may_run_no_script_but_its_own(cli, browser):
    with page_for(cli, eventful().entries) as page:
        cli.write("other.js", "document.title = 'ran'")
        added = "<script src=other.js></script><script>document.title = 'ran'</script></body>"
        page.write_text(page.read_text().replace("</body>", added))
        browser.show(page)
    assert browser.title != "ran"
    assert sum("Content Security Policy" in line for line in browser.console()) == 2


@full
def test_with_no_token_or_a_wrong_one_the_page_says_where_the_address_is(cli, browser):
    with page_for(cli, eventful().entries, "live") as address:
        bare = address.partition("?")[0]
        for page, title in ((bare, "needs its token"), (f"{bare}?token=wrong", "does not take this token")):
            with browser.visiting(page, allow=("401",)):
                browser.sees("main", title)
                assert "console-url" in browser.one("main").text and not browser.all(".tile")


@full
def test_news_arrives_by_itself_and_takes_no_focus_scroll_or_selection(cli, browser):
    state = "return [document.activeElement.dataset.rack, scrollY, String(getSelection())]"
    with cli.up("--racks", 40), served(cli) as address, browser.visiting(address):
        cli.run("submit", "first", "--nodes", 16)
        browser.sees("#running", "first")
        browser.resize(1366, 400)
        rack = browser.all(".tile")[-1].get_attribute("data-rack")
        node = browser.execute_script("return present.fleet.layouts.get(arguments[0]).nodes[0]", rack)
        browser.execute_script(
            """document.querySelector(arguments[0]).focus();
            getSelection().selectAllChildren(document.querySelector("#running a"));""",
            tile(rack),
        )
        before = browser.execute_script(state)
        assert before[0] == rack and before[1] > 0 and before[2] == "first"
        cli.run("submit", "larger", "--nodes", 32)
        cli.run("node", "fail", node)
        browser.until(lambda: "1 failed" in said_of(browser, rack))
        browser.until(lambda: browser.texts("#running a") == ["larger", "first"])
        assert browser.execute_script(state) == before


@full
def test_the_page_says_what_it_has_lost_and_catches_up(cli, browser):
    with ExitStack() as server, ExitStack() as console:
        server.enter_context(cli.up("--racks", 2))
        with browser.visiting(console.enter_context(served(cli)), allow=UNREACHED):
            browser.sees("#connection", "Live")
            console.close()
            browser.sees("#notices", "The page cannot reach")
            assert len(browser.all(".tile")) == 2
            cli.run("submit", "meanwhile", "--nodes", 2)
            console.enter_context(served(cli))
            browser.sees("#running", "meanwhile")
            browser.until(lambda: browser.texts("#notices") == [""])
            server.close()
            browser.sees("#notices", "The console cannot reach the log. What you see is from")
            assert "\\n" not in browser.one("#notices").text and "Live" not in browser.texts("#connection")
            server.enter_context(cli.up("--racks", 2))
            cli.run("submit", "later", "--nodes", 2)
            browser.sees("#running", "later")
            browser.sees("#connection", "Live")
