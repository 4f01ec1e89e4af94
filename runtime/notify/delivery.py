"""The process that checks a URL or sends one message. Only it imports Apprise.

Apprise 2.4 blocks, its time-outs are for each read and not for the whole call, its import takes a third of a
second, and it and urllib3 log URLs. A process can be killed, and this one answers only in words of its own.
"""

import codecs
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

SECONDS = 30  # for one try
CONNECT_SECONDS = 10  # to one address, so that a host's next address gets its turn
MAX_URL = 8192  # bytes

# These hand a message on as data. Any other service may read mentions, links or tags even in plain text.
_VERBATIM = ("NotifyJSON", "NotifyForm", "NotifyXML", "NotifyEmail", "NotifyPagerDuty")
_HARMLESS = {"<": "\u2039", ">": "\u203a", "@": "\uff20", "](": "] (", "://": ": //"}
_WARNINGS = ("job_hung", "test_failed", "node_quarantined", "node_down")
_SHORTEST = 80  # characters of text that are kept, however little the service takes


class Message(msgspec.Struct, frozen=True):
    id: str
    kind: str
    cluster: str
    title: str
    lines: Sequence[str]
    link: str = ""
    ids: Sequence[str] = ()  # of all that it tells
    subjects: Sequence[str] = ()


class Order(msgspec.Struct, frozen=True):
    url: str
    url_file: str
    message: Message | None  # None only checks the URL


class Answer(msgspec.Struct, frozen=True):
    problem: str = ""  # it never has a part of the URL
    service: str = ""


class _Causes(logging.Handler):
    """Apprise tells why it failed only to its logger."""

    cause = "the service did not take it"

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if status := re.search(r"\berror=([1-5]\d\d)\b", text):
            self.cause = f"the service answered with HTTP status {status[1]}"
        elif "connection error" in text.lower():
            self.cause = "the connection failed, was refused or timed out"


def carry_out(order: Order) -> Answer:
    import apprise
    from apprise.utils.parse import parse_urls

    causes, logger = _Causes(logging.WARNING), logging.getLogger("apprise")
    logger.handlers, logger.propagate = [causes], False
    try:
        url = (_read(order.url_file) if order.url_file else order.url).removeprefix("\ufeff").strip()
    except OSError as error:
        return Answer(f"its url_file cannot be read ({error.strerror})")
    if len(url.encode(errors="replace")) > MAX_URL:
        return Answer(f"its URL is longer than {MAX_URL:,} bytes")
    if not url or "\n" in url:
        return Answer("its URL is empty, or has several lines")
    if len(parse_urls(url, store_unparseable=False)) > 1:  # type: ignore[no-untyped-call]
        return Answer("it has several URLs: give each a [[notify]] table of its own")
    # Without images, since their addresses are at github.com.
    asset = apprise.AppriseAsset(
        app_id="Rackward", app_desc="Rackward", image_url_mask="", image_url_logo="", interpret_emojis=False
    )
    try:
        service = apprise.Apprise.instantiate(url, asset)
    except Exception:  # from a plugin's parser, and it may quote the URL
        service = None
    if service is None:
        return Answer("Apprise does not take its URL: the service is unknown, or a part is missing or wrong")
    sent = order.message is None or _send(service, order.message)
    return Answer("" if sent else causes.cause, str(service.service_name))


def _read(path: str) -> str:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        data = file.read(4 * MAX_URL) or b""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8", errors="replace")


def _allow_time(service: Any) -> None:
    """Apprise waits 4 s for an answer, so a slower service would get the message again for ever."""
    whole = 2 * SECONDS  # the alarm comes first
    is_mail = type(service).__name__ == "NotifyEmail"  # which has only the time-out for connecting
    stated = vars(service)  # by the URL's `rto` and `cto`
    stated.setdefault("socket_read_timeout", whole)
    stated.setdefault("socket_connect_timeout", whole if is_mail else CONNECT_SECONDS)


def _send(service: Any, message: Message) -> bool:
    """Through the plugin itself, so that `?retry=` adds no tries, and `?optional=` hides no failure."""
    from apprise import NotifyFormat, NotifyType
    from apprise.conversion import convert_between

    _allow_time(service)
    _label(service, message)
    title, lines = f"[{message.cluster}] {message.title}", list(message.lines)
    is_markdown = service.resolve_format(NotifyFormat.TEXT) == NotifyFormat.MARKDOWN
    if is_markdown:  # Apprise escapes no title
        title, lines = f"Rackward: {message.kind.replace('_', ' ')}", [title, *lines]
    gap = "\n\n" if is_markdown else "\n"
    text, end = gap.join(lines), [f"Id: {message.id}"]
    if type(service).__name__ not in _VERBATIM:
        title, text = _harmless(title), _harmless(text)
    if message.link:
        end.insert(0, f"[Open in the console]({message.link})" if is_markdown else message.link)
    # Apprise leaves a long body to the service, and PagerDuty takes 1,024 characters.
    room = service.body_maxlen - len(gap + gap.join(end)) - (0 if service.title_maxlen else len(title) + 2)
    if len(text) > (room := max(room, _SHORTEST)):
        text = f"{text[: room - 1]}…"
    if is_markdown:
        text = convert_between(NotifyFormat.TEXT, NotifyFormat.MARKDOWN, text)  # type: ignore[no-untyped-call]
    grave = NotifyType.WARNING if message.kind in _WARNINGS else NotifyType.FAILURE
    sent = service.notify(
        body=gap.join([text, *end]),
        title=title,
        notify_type=NotifyType.INFO if message.kind == "trial" else grave,
        body_format=NotifyFormat.MARKDOWN if is_markdown else NotifyFormat.TEXT,
    )
    return bool(sent)


def _harmless(text: str) -> str:
    """Apprise 2.4 passes `<!channel>` in plain text on to Slack, and finds `@everyone` for Discord itself."""
    for markup, harmless in _HARMLESS.items():
        text = text.replace(markup, harmless)
    return text


def _label(service: Any, message: Message) -> None:
    """Puts the id where a program can read it."""
    name = type(service).__name__
    if name == "NotifyPagerDuty":
        service.dedup, service.click = service.dedup or message.id, service.click or message.link
    elif name in _VERBATIM:
        service.headers["X-Rackward-Id"] = message.id
    if name == "NotifyJSON":
        fields = ("id", "kind", "cluster", "link", "ids", "subjects")
        service.payload_extras = {key: getattr(message, key) for key in fields} | service.payload_extras


def main() -> None:
    signal.alarm(SECONDS)  # also if Rackward has been killed
    order = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Order)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a plugin prints is not the answer
    with answers:
        answers.write(msgspec.msgpack.encode(carry_out(order)))


if __name__ == "__main__":
    main()
