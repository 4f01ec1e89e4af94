"""Joins the files of `assets/` into one HTML page, which can run no script but its own.

The policy and the style sheets go before index.html's `</head>`, and the scripts before its `</body>`, each
kind in the order of the files' names. The scripts share one scope, in strict mode.
"""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple


class Page(NamedTuple):
    policy: str  # its Content-Security-Policy
    start: bytes
    end: bytes  # from the script on, so that a saved page can put its documents before it

    @property
    def html(self) -> bytes:
        return self.start + self.end


def page(*, live: bool) -> Page:
    """Only a live page may make requests, and only to where it came from."""
    assets = {
        each.name: each.read_text("utf-8")
        for each in files("rackward.console").joinpath("assets").iterdir()
        if each.name.endswith((".html", ".css", ".js"))
    }
    style, script = _joined(assets, ".css"), '"use strict";\n' + _joined(assets, ".js")
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'" + "; connect-src 'self'" * live
    )
    head, rest = assets["index.html"].split("</head>")
    body, foot = rest.split("</body>")
    meta = f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    start = f"{head}{meta}\n<style>{style}</style>\n</head>{body}"
    return Page(policy, start.encode(), f"<script>{script}</script>\n</body>{foot}".encode())


def _joined(assets: dict[str, str], suffix: str) -> str:
    return "\n".join(assets[name] for name in sorted(assets) if name.endswith(suffix))


def _hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
