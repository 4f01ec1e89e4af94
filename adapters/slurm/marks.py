"""How Rackward marks what it sets on Slurm as its own. The adapter keeps nothing else."""

import re
from typing import Literal
from urllib.parse import quote, unquote

from msgspec import Struct

_RESERVATION_PREFIX = "rackward_"
CHECKED = "gpu-health "  # starts the reason of a drain by `health check`, which the site undoes
_NUMBER = "([0-9]{1,18})"
_JOB_MARK = re.compile(
    rf" ?rackward\[pool=(\S+) gen={_NUMBER}(?: (\w+)={_NUMBER}@{_NUMBER})?"
    rf"(?: until={_NUMBER})?(?: after={_NUMBER})?\](?: \([^()]*\))?"
)
_COUNT = "([1-9][0-9]{0,8})"
_SIZE = re.compile(
    rf" ?rackward-size\[asked={_COUNT}-{_COUNT} tasks={_NUMBER} cpus={_NUMBER} given={_COUNT},{_COUNT}\]"
)
_OUTPUT = re.compile(r" ?rackward-output \([^()]*\)")
_NOTE = re.compile(r" ?rackward-note \(([^()]*)\)")
_NOTICE = re.compile(r" ?rackward-notice\[([^\]]+)\] \([^()]*\)")
_REASON = re.compile(r"rackward\[([^\]]+)\](?: (failed|draining):)?")
_WINDOW = re.compile(rf"{_RESERVATION_PREFIX}.+\.window-([^.]+)-\d+")
_TEST = re.compile(rf"{_RESERVATION_PREFIX}[^\s,]+\.test-([0-9a-z-]+)")
_RELEASED = re.compile(r" ?rackward-released\[([^\]]+)\]")

# stopping, signalled: it has been told to save. parked: its start time is put off.
# requeued: Slurm keeps it back after Rackward's requeue, which a release must undo.
# waiting: its start time is put off until Rackward places it. sent: it may start.
Step = Literal["stopping", "signalled", "requeued", "parked", "waiting", "sent"]


class JobMark(Struct, frozen=True):
    """Kept in the job's AdminComment, which its owner can read and cannot write."""

    pool: str = ""
    generation: int = 0
    step: str = ""
    step_generation: int = 0
    step_restarts: int = 0  # a step belongs to one run of the job
    # In Unix time: when an order to save lapses, or the start time that Rackward has given the job.
    until: int = 0
    after: int = 0  # when its time to save is up, or the start time that its owner had given it


def read_mark(admin_comment: str) -> JobMark:
    found = _JOB_MARK.search(admin_comment)
    if found is None:
        return JobMark()
    return JobMark(found[1], int(found[2]), found[3] or "", *(int(text or 0) for text in found.groups()[3:]))


def write_mark(admin_comment: str, mark: JobMark, why: str) -> str:
    """The comment with this mark, and whatever the site keeps there. With no `why`, the last one stays."""
    old = _JOB_MARK.search(admin_comment)
    said = f" ({_sanitized(why)})" if why else old[0][old[0].index("]") + 1 :] if old else ""
    step = f" {mark.step}={mark.step_generation}@{mark.step_restarts}" if mark.step else ""
    step += f" until={mark.until}" if step and mark.until else ""
    step += f" after={mark.after}" if step and mark.after else ""
    new = f" rackward[pool={mark.pool} gen={mark.generation}{step}]{said}"
    start, end = old.span() if old else (len(admin_comment), len(admin_comment))
    return f"{admin_comment[:start]}{new}{admin_comment[end:]}".lstrip()


class SizeMark(Struct, frozen=True):
    """What a job's owner asked Slurm for."""

    nodes: int
    most: int  # above `nodes` for a range
    tasks: int
    cpus: int
    given: tuple[int, ...] = ()  # its nodes before and after Rackward's last change


def read_size(admin_comment: str) -> SizeMark | None:
    if (found := _SIZE.search(admin_comment)) is None:
        return None
    nodes, most, tasks, cpus, *given = map(int, found.groups())
    return SizeMark(nodes, most, tasks, cpus, tuple(given))


def with_size(admin_comment: str, mark: SizeMark | None) -> str:
    rest = _SIZE.sub("", admin_comment)
    if mark is None:
        return rest.lstrip()
    asked = f"asked={mark.nodes}-{mark.most} tasks={mark.tasks} cpus={mark.cpus}"
    return f"{rest} rackward-size[{asked} given={','.join(map(str, mark.given))}]".lstrip()


def with_output(admin_comment: str, text: str) -> str:
    output = f" rackward-output ({_readable(text, 200)})" if text else ""
    return f"{_OUTPUT.sub('', admin_comment)}{output}".lstrip()


def with_note(admin_comment: str, text: str) -> str:
    """With what the adapter itself has to tell the job's owner, beside any notice. No text takes it back."""
    text = _readable(text.replace("[", " "), 1100)  # an open bracket could join up with a later mark
    if text == (found[1] if (found := _NOTE.search(admin_comment)) else ""):
        return admin_comment
    note = f" rackward-note ({text})" if text else ""
    return f"{_NOTE.sub('', admin_comment)}{note}".lstrip()


def with_notice(admin_comment: str, pool: str, text: str) -> str:
    """The comment with this notice to the job's owner. No text takes the last one back."""
    notice = f" rackward-notice[{pool}] ({_readable(text, 400)})" if text else ""
    return f"{_NOTICE.sub('', admin_comment)}{notice}".lstrip()


def notified_by(admin_comment: str) -> str:
    """The pool whose notice the comment has, if it has one."""
    return found[1] if (found := _NOTICE.search(admin_comment)) else ""


def drain_reason(pool: str, verdict: str, why: str) -> str:
    """A launcher that cannot reach Rackward reads the verdict here."""
    return f"rackward[{pool}] {verdict}: {_sanitized(why)}"


def drained_as(reason: str) -> str:
    """The verdict for which Rackward gave a node this reason, if it did."""
    return found[2] or "" if (found := _REASON.match(reason)) else ""


def drained_by(reason: str) -> str:
    """The pool for which Rackward gave a node this reason, if it did."""
    return found[1] if (found := _REASON.match(reason)) else ""


def checked_as(reason: str) -> Literal["fatal", "drain"] | None:
    """The severity of a drain that `health check --drain` has made."""
    if reason.startswith(f"{CHECKED}failed:"):
        return "fatal"
    return "drain" if reason.startswith(f"{CHECKED}draining:") else None


def released_pools(node_comment: str) -> list[str]:
    return _RELEASED.findall(node_comment)


def with_release(node_comment: str, pool: str, released: bool) -> str:
    rest = _RELEASED.sub(lambda found: "" if found[1] == pool else found[0], node_comment)
    return (f"{rest} rackward-released[{pool}]" if released else rest).lstrip()


def reservation_name(pool: str, purpose: str) -> str:
    """`purpose` is spares, loan, barred, job-ID, test-ID or a window. It has no dot, so a pool's name can."""
    return f"{_RESERVATION_PREFIX}{pool}.{purpose}"


def job_reservation(pool: str, job: str) -> str:
    return reservation_name(pool, f"job-{job}")


def name_of_test(pool: str, test: str) -> str:
    """Of its reservation and of its job."""
    return reservation_name(pool, f"test-{test}")


def id_of_test(name: str) -> str:
    """The test that a reservation or a job of this name would be for, if any."""
    return found[1] if (found := _TEST.fullmatch(name)) else ""


def reserved_by(reservation: str) -> str:
    """The pool for which Rackward made this reservation, if it did."""
    ours = reservation.startswith(_RESERVATION_PREFIX)
    return reservation.removeprefix(_RESERVATION_PREFIX).rpartition(".")[0] if ours else ""


def window_name(pool: str, rack: str, opens: float) -> str:
    """Slurm will not move the start of a reservation that has begun, so each time has a name of its own."""
    return reservation_name(pool, f"window-{quote(rack, safe='').replace('.', '%2E')}-{max(int(opens), 0)}")


def window_of(reservation: str) -> str:
    """The rack whose maintenance window this reservation is, if it is one of Rackward's."""
    return unquote(found[1]) if (found := _WINDOW.fullmatch(reservation)) else ""


def _readable(text: str, most: int) -> str:
    """It keeps host lists and file names readable. With no `=` or parenthesis, it cannot pass for a mark."""
    return " ".join(re.sub(r"[^\w.,:;@/+%?'`\[\]-]", " ", text).split())[:most]


def _sanitized(text: str) -> str:
    """Users' text, with nothing that Slurm's parsers or these marks give a meaning to."""
    return re.sub(r"[^\w .,:;@/+-]", " ", text)[:200].strip()
