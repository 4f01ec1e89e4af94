import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from support.browser import chromium
from support.nats import PATIENCE
from support.recording import Recording, eventful, exported, unchecked

NAMES = ("<img src=x onerror=alert(1)>", "</script><script>alert(2)//", "<!--{{7*7}}", "\x1b[31mred\u202e")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def report(cli, entries):
    cli.run("report", "--log", exported(cli.home / "log.jsonl", entries), "--out", "report.html")
    return cli.home / "report.html"


def picture(browser):
    return browser.execute_script("return document.getElementById('map').toDataURL()")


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


def test_the_slider_moves_the_map_and_names_stay_text_in_chromium(cli, browser):
    page = report(cli, one_fault(*NAMES).entries)
    browser.show(page)
    browser.one("#map").send_keys(Keys.RIGHT)
    for name in (*NAMES[:3], r"\x1b[31mred\u202e"):
        assert name in browser.one("#rack").text
    assert NAMES[0] in browser.one("#incidents").text
    assert not browser.find_elements("tag name", "img") and "\x1b" not in page.read_text()
    last = picture(browser)
    browser.one("#slider").send_keys(Keys.HOME)
    assert browser.one("#rack").text == "Rack b\nb01 to b18 idle"
    assert picture(browser) != last
    browser.one("#slider").send_keys(Keys.END)
    assert picture(browser) == last
    assert (browser.requests(), browser.console()) == ([page.as_uri()], [])


@pytest.mark.full
def test_the_keyboard_alone_leads_from_an_incident_to_its_rack(cli, browser):
    browser.show(report(cli, one_fault("llm").entries))
    reached = []
    for _ in range(4):
        ActionChains(browser).send_keys(Keys.TAB).perform()
        focus = browser.switch_to.active_element
        reached.append(focus.get_attribute("id") or focus.tag_name)
    assert reached == ["slider", "map", "find", "button"]
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    assert browser.one("#rack").text.startswith("Rack b\nb01 failed")
    ActionChains(browser).send_keys(Keys.PAGE_DOWN).perform()
    assert "failed" not in browser.one("#rack").text
    assert browser.one("#slider").get_attribute("aria-valuetext") == browser.one("#moment").text


@pytest.mark.full
def test_a_search_and_a_click_choose_a_rack(cli, browser):
    browser.show(report(cli, one_fault("llm").entries))
    browser.one("#find").send_keys("LLM")
    assert browser.one("#found").text.startswith("In 1 of 2 racks")
    assert browser.one("#rack h3").text == "Rack b"
    floor = browser.one("#map")
    ActionChains(browser).move_to_element_with_offset(
        floor, 30 - floor.size["width"] // 2, 0
    ).click().perform()
    assert browser.one("#rack h3").text == "Rack a"


@pytest.mark.full
def test_the_map_follows_the_colour_scheme_and_no_two_states_differ_by_colour_alone(cli, browser):
    browser.show(report(cli, eventful().entries))
    light = picture(browser)
    browser.prefer("dark")
    WebDriverWait(browser, PATIENCE).until(lambda _: picture(browser) != light)
    shapes = browser.execute_script("""
        return [...document.querySelectorAll("#legend canvas")].map((glyph) => {
          const { data } = glyph.getContext("2d").getImageData(0, 0, glyph.width, glyph.height);
          const lit = (at) => data[at + 3] > 128 && Math.max(...data.slice(at, at + 3)) > 100;
          return Array.from({ length: data.length / 4 }, (_, pixel) => +lit(pixel * 4)).join("");
        })""")
    assert len(set(shapes)) == len(shapes) == 10


@pytest.mark.full
def test_the_page_may_run_no_script_but_its_own(cli, browser):
    page = report(cli, eventful().entries)
    cli.write("other.js", "document.title = 'ran'")
    added = "<script src=other.js></script><script>document.title = 'ran'</script></main>"
    page.write_text(page.read_text().replace("</main>", added))
    browser.show(page)
    assert browser.title != "ran"
    assert sum("Content Security Policy" in line for line in browser.console()) == 2


@pytest.mark.full
@pytest.mark.parametrize("commits", [1, 2, 3, 4, 6, None])
def test_a_tiny_log_gives_a_sensible_page(cli, browser, commits):
    browser.show(report(cli, eventful().entries[:commits]))
    text = browser.one("main").text
    assert "no racks yet" in text or "Rack a" in text
    assert not any(word in text for word in ("NaN", "undefined", "None"))
    assert browser.console() == []


@pytest.mark.full
def test_a_live_cluster_is_reported(cli, browser):
    with cli.up("--racks", 2):
        cli.run("report", "--out", "report.html")
    browser.show(cli.home / "report.html")
    assert "live log · 2 racks, 36 nodes" in browser.one("header").text


def test_a_cut_export_is_reported_as_far_as_it_is_sound(cli):
    log = exported(cli.home / "log.jsonl", eventful().entries)
    lines = log.read_text().splitlines()
    log.write_text("\n".join(lines)[:-20])
    stderr = cli.run("report", "--log", log, "--out", "report.html", status=2).stderr
    html = (cli.home / "report.html").read_text()
    problem = stderr.splitlines()[-1].removeprefix("rackward: ")
    assert str(len(lines)) in problem.removeprefix(str(log))
    assert problem[: len(str(log)) + 8] in html and "The log is damaged" in html and "Rack map" in html


def test_a_failure_leaves_the_old_page_and_the_log_as_they_were(cli):
    page, log = cli.write("report.html", "old"), cli.write("log.jsonl", "")
    assert "has no events" in cli.error("report", "--log", log, "--out", page)
    assert "named twice" in cli.error("report", "--log", page, "--out", "report.html")
    assert "cannot be written" in cli.error("report", "--log", log, "--out", "missing/report.html")
    assert page.read_text() == "old"
    assert sorted(path.name for path in cli.home.iterdir()) == ["log.jsonl", "report.html"]


@pytest.mark.full
def test_an_edited_export_that_breaks_within_a_commit_is_reported_up_to_there(cli):
    log = unchecked(cli.home / "log.jsonl", eventful().entries)
    # The fold finds this out while it indexes the rack.
    log.write_text(log.read_text().replace('"how":"swap","job":"llm"', '"how":"swap","job":"nobody"'))
    assert "does not fit" in cli.run("report", "--log", log, "--out", "report.html", status=2).stderr
    assert "The log is damaged" in (cli.home / "report.html").read_text()
