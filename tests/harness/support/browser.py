"""A real Chromium, which keeps what each page requests and what it writes to the console.

    with browser.visiting(path_or_address, "#/job/llm", width=390):
        browser.sees("main", "running")

Leaving the block fails on any console error, and on any request that is not for the page's own server.
"""

import json
import os
import shutil
from base64 import b64decode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import pytest
from selenium import webdriver
from selenium.common import NoSuchElementException, StaleElementReferenceException, TimeoutException
from selenium.webdriver.support.wait import WebDriverWait

from support.nats import PATIENCE

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1400,1000",
)


class Browser(webdriver.Chrome):
    @contextmanager
    def visiting(
        self, page: Path | str, fragment: str = "", *, allow: tuple[str, ...] = (), **looks: Any
    ) -> Iterator[None]:
        """`allow` has parts of the console lines that the test provokes, such as "404"."""
        address = self.show(page, fragment, **looks)
        yield
        self.get("about:blank")
        assert [line for line in self.console() if not any(part in line for part in allow)] == []
        own = address if isinstance(page, Path) else urljoin(address, ".")
        assert [url for url in self.requests() if not url.startswith(own)] == []

    def show(self, page: Path | str, fragment: str = "", scheme: str = "light", width: int = 1366) -> str:
        self.get("about:blank")
        self.requests(), self.console()  # reading a log empties it
        self.prefer(scheme)
        self.resize(width)
        address = page.as_uri() if isinstance(page, Path) else page
        self.get(address + fragment)
        self.until(lambda: self.all("main[aria-busy=false], #notices *"))
        return address

    def go(self, fragment: str) -> None:
        """Follows a link within the page, and waits until it is drawn."""
        script = "location.hash = arguments[0]; redraw().then(arguments[1])"
        self.execute_async_script(script, fragment)
        self.until(lambda: self.all("main[aria-busy=false]"))

    def until(self, condition: Callable[[], Any]) -> Any:
        passing = (NoSuchElementException, StaleElementReferenceException)
        return WebDriverWait(self, PATIENCE, 0.05, passing).until(lambda _: condition())

    def sees(self, selector: str, text: str) -> None:
        try:
            self.until(lambda: any(text in each for each in self.texts(selector)))
        except TimeoutException:
            raise AssertionError(f"No {text!r} in {self.texts(selector)}: {self.console()}") from None

    def texts(self, selector: str) -> list[str]:
        found = "[...document.querySelectorAll(arguments[0])]"
        return self.execute_script(f"return {found}.map((e) => e.innerText ?? e.textContent)", selector)

    def press(self, *keys: str) -> None:
        webdriver.ActionChains(self).send_keys(*keys).perform()

    @property
    def fragment(self) -> str:
        return self.execute_script("return location.hash")

    def overflows(self) -> bool:
        """Whether the page scrolls sideways."""
        root = "document.documentElement"
        return self.execute_script(f"return {root}.scrollWidth > {root}.clientWidth")

    def resize(self, width: int, height: int = 800) -> None:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def photograph(self, path: Path | str) -> None:
        """The whole page, however long it is."""
        size = self.execute_cdp_cmd("Page.getLayoutMetrics", {})["cssContentSize"]
        options = {"captureBeyondViewport": True, "clip": {**size, "scale": 1}}
        Path(path).write_bytes(b64decode(self.execute_cdp_cmd("Page.captureScreenshot", options)["data"]))

    def prefer(self, scheme: str) -> None:
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def one(self, selector: str) -> Any:
        return self.find_element("css selector", selector)

    def all(self, selector: str) -> list[Any]:
        return self.find_elements("css selector", selector)

    def requests(self) -> list[str]:
        messages = (json.loads(line["message"])["message"] for line in self.get_log("performance"))
        urls = (m["params"]["request"]["url"] for m in messages if m["method"] == "Network.requestWillBeSent")
        return [url for url in urls if not url.startswith(("data:", "chrome:", "about:"))]

    def console(self) -> list[str]:
        return [line["message"] for line in self.get_log("browser")]


@contextmanager
def chromium() -> Iterator[Browser]:
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not binary or not driver:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in _FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with Browser(options=options, service=webdriver.ChromeService(driver)) as browser:
        yield browser
