"""Where Rackward keeps a user's files, by the XDG base directory rules."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from rackward.events.errors import InputError

URL_FILE = "nats-url"
CONSOLE_FILE = "console-url"


def default_data_dir() -> Path:
    return _base("XDG_DATA_HOME", ".local/share") / "rackward"


def cache_dir() -> Path:
    return _base("XDG_CACHE_HOME", ".cache") / "rackward"


def read_url(data_dir: Path) -> str | None:
    """The URL, with its token, that `up` published in `data_dir`."""
    path = data_dir / URL_FILE
    try:
        return path.read_text(errors="replace").strip() or None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror}. Run as the user who ran `up`, or pass --nats."
        ) from None


def open_private(path: Path, mode: str) -> IO[str]:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def write_private(path: Path, text: str) -> None:
    """Only this user can read it, and no reader finds it half written."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    with open_private(draft, "x") as file:
        file.write(text)
    draft.replace(path)


def sync_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):  # a running server may just have removed it
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _base(variable: str, fallback: str) -> Path:
    path = Path(os.environ.get(variable, ""))
    return path if path.is_absolute() else Path.home() / fallback  # the rules say to ignore a relative path
