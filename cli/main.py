"""The `rackward` command. It imports only the module of the command that runs, so that it starts quickly."""

import io
import os
import signal
import sys
from collections import UserDict
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from rackward.analysis.text import plain
from rackward.cli.loader import load_command, summary_of
from rackward.cli.render.progress import ShownProgress
from rackward.cli.render.screen import write_note
from rackward.events.errors import NO_ROOM, InputError, RackwardError
from rackward.operations.feedback import DISPLAY, Display

_SECTIONS = {
    "Start": "up run watchdog agent launch",
    "Change": "submit cancel node rack pause resume release policy restore",
    "Look": "status console hosts tail export explain incidents goodput replay report progress "
    "topology health doctor",
    "Plan": "simulate advise capacity",
}


class _Loaded(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        self.data[name] = self.data[name] or load_command(name)
        return self.data[name]


class _Commands(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Loaded(dict.fromkeys(" ".join(_SECTIONS.values()).split()))

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:9}", summary_of(name)) for name in names.split()])

    def invoke(self, ctx: Any) -> Any:
        # Typer would exit with 1, which here means that the answer is no.
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            _drop_output()
            sys.exit(128 + signal.SIGPIPE)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            _drop_output()
            raise InputError(f"the output is cut short ({error.strerror}): make room for it.") from None


def _drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Keeps jobs inside racks, swaps in spares, and clears racks for jobs that wait.

    To see it work, run `rackward up --demo`.

    A command takes its server from the first of --nats, --data-dir, the url in --config, NATS_URL, and the
    `up` or demo on this machine. A duration is seconds, or 90s, 15m, 1h30m, 7d or Slurm's 1-02:03:04.
    """
    if version:
        from importlib import metadata

        print(f"rackward {metadata.version('rackward')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit
    DISPLAY.set(Display(write_note, ShownProgress))
    _log_to_stderr()


def _log_to_stderr() -> None:
    import structlog

    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,  # trace_id
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(colors=False, repr_native_str=True),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(20),  # info and above
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )


def _fail(message: str, status: int) -> NoReturn:
    print("rackward:", "\n".join(plain(line) for line in message.split("\n")), file=sys.stderr)
    sys.exit(status)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a name that the locale lacks is no error
    try:
        status = app(prog_name="rackward", standalone_mode=False)
    except RackwardError as error:
        _fail(" ".join([str(error), *getattr(error, "__notes__", ())]), error.exit_status)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        # A usage error. Its class is Click's or, in later Typers, a private copy's.
        if (describe := getattr(error, "format_message", None)) is None:
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "rackward")
        _fail(f"{describe()}\nSee `{command} --help`.", 2)
    sys.exit(status if isinstance(status, int) else 0)
