"""The console of a log, live or saved, and a tour of its views after a repair."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.browser import Browser, chromium
from support.cli import Cli, wait_for

HOWS = ("live", "saved")


@contextmanager
def page_of(cli: Cli, how: str, *source: object) -> Iterator[Path | str]:
    """`source` is `--log FILE`, or nothing for the cluster that is up."""
    if how == "saved":
        cli.run("report", *source, "--out", "report.html")
        yield cli.home / "report.html"
        return
    address = cli.home / "address"
    address.unlink(missing_ok=True)
    with cli.started("console", *source, "--url-file", address):
        wait_for(address.exists, "the console's address")
        yield address.read_text().strip()


def marks(browser: Browser, phase: str) -> dict[str, str]:
    """The labels of the nodes in one of an incident's three drawings."""
    script = """return [...document.querySelectorAll(`[data-phase=${arguments[0]}] .marked`)]
        .map((node) => [decodeURIComponent(node.hash.slice(7)), node.querySelector("em").textContent])"""
    return dict(browser.execute_script(script, phase))


def drawn(browser: Browser, phase: str, node: str) -> str:
    """What one of an incident's three drawings says is on a node."""
    return browser.one(f'[data-phase={phase}] .node[href="#/node/{node}"] small').get_attribute("textContent")


def is_sound(browser: Browser) -> bool:
    text = browser.one("main").get_attribute("textContent")
    broken = [word for word in ("NaN", "undefined", "null", "[object", "not loaded") if word in text]
    assert not broken and not browser.overflows(), (browser.fragment, broken, browser.console())
    return True


def tour(cli: Cli, failed: str, replacement: str, repair: str) -> None:
    """From the fleet of the cluster that is up, whose one incident has been repaired, to every other view."""
    [incident] = json.loads(cli.run("incidents", "--json").stdout)["incidents"]
    [job] = incident["jobs"]
    with chromium() as browser:
        for how in HOWS:
            with page_of(cli, how) as page, browser.visiting(page):
                browser.sees("#connection", "Live" if how == "live" else "Saved report")
                browser.sees("main", job["job"])
                browser.sees("main .legend", "failed")
                assert is_sound(browser)

                browser.go("#/incidents")
                browser.one("[data-table=incidents] td a").click()
                browser.sees("h1", f"{failed} failed")
                browser.sees(".figures .value", repair)
                assert browser.fragment == f"#/incident/{incident['id']}"
                assert drawn(browser, "before", failed) == drawn(browser, "after", replacement) == job["job"]
                assert list(marks(browser, "at")) == [failed]
                assert marks(browser, "after") == {failed: "failed", replacement: "replacement"}
                assert is_sound(browser)

                browser.one("[data-table=hits] a").click()
                browser.sees("h1", f"Job {job['job']}")
                browser.sees(".heading .badge", "running")
                assert {failed, replacement} <= set(browser.texts("[data-plot=places] .plot-side text"))
                browser.sees("[data-table=job-incidents]", incident["id"])
                assert is_sound(browser)

                browser.go(f"#/node/{failed}")
                browser.sees(".heading .badge", "failed")
                browser.sees("[data-table=stays]", job["job"])
                browser.sees(".command code", failed)
                assert is_sound(browser)

                browser.go("#/trends")
                browser.sees("[data-table=riskiest]", failed)
                assert is_sound(browser)
