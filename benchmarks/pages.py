"""A real `rackward console`, and what looks at it: Chromium, or clients that ask as an open page does."""

import asyncio
import os
import shutil
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from benchmarks.lab import LabError
from benchmarks.site import PATIENCE, RACKWARD
from rackward.runtime.tasks import tasks

if TYPE_CHECKING:
    from selenium.webdriver import Chrome

# Before the page's own script: when each selector first matched, taken once the frame with it is painted.
_WATCH = """
window.watch = (selector) => new Promise((resolve) => {
  const look = () => {
    if (!document.querySelector(selector)) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve([Date.now() / 1000, performance.now() / 1000])));
  };
  const observer = new MutationObserver(look);
  observer.observe(document, { childList: true, subtree: true, attributes: true });
  look();
});
window.watched = watch("main[aria-busy=false] #map .tile");
"""


class Console(NamedTuple):
    address: str
    pid: int

    @asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientSession]:
        url = URL(self.address)
        headers = {"Authorization": f"Bearer {url.query['token']}"}
        async with aiohttp.ClientSession(url.origin(), headers=headers, raise_for_status=True) as session:
            yield session

    @property
    def peak_bytes(self) -> int:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


@asynccontextmanager
async def console(url: str, folder: Path) -> AsyncIterator[Console]:
    """Once it has read the whole log."""
    kept = folder / "console-url"
    process = await asyncio.create_subprocess_exec(
        RACKWARD, "console", "--nats", url, "--url-file", kept, stdout=subprocess.DEVNULL
    )
    try:
        async with asyncio.timeout(PATIENCE):
            while not kept.exists():
                if process.returncode is not None:
                    raise LabError(f"rackward console ended with {process.returncode}")
                await asyncio.sleep(0.05)
            started = Console(kept.read_text().strip(), process.pid)
            async with started.session() as session:
                while (await _get(session, "now"))["reading"] is not None:  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
        yield started
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def _get(session: aiohttp.ClientSession, path: str) -> Any:
    async with session.get(f"/api/{path}") as answer:
        return msgspec.json.decode(await answer.read())


@asynccontextmanager
async def open_pages(console: Console, count: int) -> AsyncIterator[list[int]]:
    """Each has its own connection, and follows the changes. Gives how many answers each has had."""
    answers, loaded = [0] * count, asyncio.Barrier(count + 1)

    async def page(number: int) -> None:
        async with console.session() as session:
            now = await _get(session, "now")
            seq = (await _get(session, f"tape/{now['chunk']}"))["seq"]
            await loaded.wait()
            while True:
                seq = (await _get(session, f"changes?after={seq}"))["now"]["seq"]
                answers[number] += 1

    async with tasks() as start:
        for number in range(count):
            start(page(number))
        await loaded.wait()
        yield answers


class Tab:
    """Its methods block."""

    def __init__(self, browser: "Chrome") -> None:
        self._browser = browser
        browser.set_script_timeout(PATIENCE)
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _WATCH})

    def leave(self) -> None:
        self._browser.get("about:blank")

    def load(self, console: Console, racks: int) -> float:
        """The seconds from asking for the page until its map is painted."""
        self._browser.get(console.address)
        _, seconds = self._seen()
        if (drawn := len(self._browser.find_elements("css selector", "#map .tile"))) != racks:
            raise LabError(f"the page has {drawn} racks of {racks}")
        return seconds

    def watch_for_fault(self, rack: str) -> None:
        selector = f'.tile[data-rack="{rack}"] path.failed'
        self._browser.execute_script("window.watched = watch(arguments[0])", selector)

    def painted_at(self) -> float:
        return self._seen()[0]

    def _seen(self) -> tuple[float, float]:
        at, since_asked = self._browser.execute_async_script("watched.then(arguments[0])")
        return at, since_asked


@contextmanager
def chromium() -> Iterator[Tab]:
    from selenium import webdriver  # only this part needs it

    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not binary or not driver:
        raise LabError("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = (
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
    )
    for flag in ("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--window-size=1400,1000", *quiet):
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options=options, service=webdriver.ChromeService(driver)) as browser:
        yield Tab(browser)
