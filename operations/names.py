"""Names that a user gave: whether the cluster has them, and what may have been meant."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence

from rackward.analysis.text import listed, plain
from rackward.events.errors import InputError, RackwardError, shown
from rackward.files.messages import did_you_mean


def which_job(word: str, names: Collection[str]) -> str:
    """As `did_you_mean`. On Kubernetes a job is NAMESPACE/NAME, and people leave the namespace out."""
    meant = sorted(name for name in names if f"/{word}/" in f"{name}/")
    # A workload whose groups are jobs has none of its own name.
    groups = (name for name in names if f"/{word}-" in f"/{name}" and name.rpartition("-")[2].isdigit())
    if meant := meant or sorted(groups):
        return f" (did you mean {listed([shown(name) for name in meant], last='or')}?)"
    return did_you_mean(word, names)


def unknown(cluster: str, what: str, name: str, known: Collection[str]) -> str:
    # Its neighbours in the alphabet are few enough to compare, in a fleet of any size.
    names = sorted(known)
    place = bisect_left(names, name)
    alike = names[max(place - 1000, 0) : place + 1000]
    hint = (which_job(name, names) if what == "job" else "") or did_you_mean(name, alike)
    return f"cluster {cluster} has no {what} named {shown(name)}{hint}"


def refuse_unknown(cluster: str, what: str, names: Iterable[str], known: Collection[str]) -> None:
    if missing := [name for name in names if name not in known]:
        more = f", nor {len(missing) - 1:,} more of those given" if len(missing) > 1 else ""
        raise InputError(f"{unknown(cluster, what, missing[0], known)}{more}. Nothing was changed.")


def raise_refusals(cluster: str, reasons: Sequence[str]) -> None:
    if reasons:
        more = f" (and {len(reasons) - 1:,} more)" if len(reasons) > 1 else ""
        raise RackwardError(plain(f"cluster {cluster}: {reasons[0]}{more}."))
