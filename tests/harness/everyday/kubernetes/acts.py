"""Draws what owners and operators do on an ordinary day, from a seed alone."""

import random
from collections.abc import Mapping
from typing import Any

from everyday.frame import Act
from support.kubernetes import rack_names

RACKS, RACK_SIZE, SLICE, SPARES = 3, 6, 4, 2
NODES = [node for nodes in rack_names(RACKS, RACK_SIZE).values() for node in nodes]
_BUSY = 14  # nodes asked for, above which work ends faster than it comes
_MOST_OUT = 3
# The kinds of workload, each as a verb and the details that set it apart.
VARIETIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Job": ("job", {}),
    "Job in Kueue": ("job", {"queue": "main"}),
    "Job behind the AdmissionCheck": ("job", {"queue": "checked"}),
    "Job under TAS": ("job", {"queue": "tas"}),
    "Job with claims": ("job", {"claims": True}),
    "JobSet": ("jobset", {}),
    "JobSet of two roles": ("jobset", {"roles": True, "size": SLICE + 2}),
    "exclusive JobSet": ("jobset", {"exclusive": True}),
    "LeaderWorkerSet": ("lws", {}),
    "exclusive LeaderWorkerSet": ("lws", {"exclusive": True}),
    "StatefulSet": ("sts", {}),
    "pods by label": ("deployment", {}),
    "RayCluster": ("raycluster", {}),
    "RayJob": ("rayjob", {}),
    "TrainJob": ("trainjob", {}),
    "PyTorchJob": ("pytorchjob", {}),
}
_GANGS = tuple({verb: None for verb, _ in VARIETIES.values()})
_SUSPENDS = ("job", "jobset", "raycluster", "rayjob", "trainjob", "pytorchjob")


def variety(verb: str, details: Mapping[str, Any]) -> str | None:
    """The last that it is, which is the most particular."""
    fitting = [
        name for name, (own, marks) in VARIETIES.items() if own == verb and marks.items() <= details.items()
    ]
    return fitting[-1] if fitting else None


def draw(rng: random.Random, count: int) -> list[Act]:
    day = _Day(rng)
    while len(day.acts) < count:
        choices = day.choices()
        rng.choices(list(choices), list(choices.values()))[0]()
    return day.acts


class _Day:
    """Keeps just enough in mind to draw acts that make sense. A node is mostly named by a job's rank."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.acts = rng, list[Act]()
        self.work: dict[str, dict[str, Any]] = {}  # what has not been ended, by name
        self.out: dict[str, str] = {}  # by the name of a trouble, the act that ends it
        self.away = ""  # the act that brings Rackward back
        self.away_since = 0
        self.dra = self.often(0.25)  # then every pod claims its GPUs, and Kueue is not used
        self.deck = ["Job with claims"] * self.dra  # the kinds that come next

    def choices(self) -> dict[Any, float]:
        asked = sum(one.get("size", 1) * one.get("groups", 1) for one in self.work.values())
        gangs = bool(self.named(*_GANGS))
        room, trouble = (1 if asked < _BUSY else 0.15), gangs and len(self.out) < _MOST_OUT
        if asked < _BUSY / 2:
            return {self.gang: 1}
        return {
            self.gang: 7 * room,
            self.pod: 2,
            self.end: 1 if asked < _BUSY else 5,
            self.close: 4 * trouble,
            self.fault: 4 * trouble,
            self.reopen: len(self.out),
            self.evict: 1.5 * gangs,
            self.change: 4 if self.untried(self.changeable()) else 2.5 * bool(self.changeable()),
            self.suspend: 2.5 * bool(self.named(*_SUSPENDS)),
            self.budget: 0.7 * gangs,
            self.cancel: 2 * gangs,
            self.leave: 2 * (not self.away),
            self.come_back: bool(self.away) * (len(self.acts) - self.away_since) * 2,
        }

    def add(self, verb: str, subject: str = "", pause: float | None = None, **details: Any) -> None:
        """After a pause of a second or more, the player also waits until nothing is under way."""
        pause = self.rng.choice((0, 0.3, 1, 1, 2)) if pause is None else pause
        self.acts.append(
            Act(verb, subject, {k: v for k, v in details.items() if v not in ("", False)}, pause)
        )

    def named(self, *verbs: str) -> list[str]:
        return [name for name, one in self.work.items() if one["verb"] in verbs]

    def untried(self, names: list[str]) -> list[str]:
        return [name for name in names if sum(act.subject == name for act in self.acts) == 1]

    def one_of(self, names: list[str]) -> str:
        """Each verb is as likely as another, and what has been left alone so far comes first."""
        names = self.untried(names) or names
        verb = self.rng.choice(sorted({self.work[name]["verb"] for name in names}))
        return self.rng.choice([name for name in names if self.work[name]["verb"] == verb])

    def often(self, share: float) -> bool:
        return self.rng.random() < share

    def submit(self, verb: str, **details: Any) -> None:
        name = f"{verb}{len(self.acts)}"
        self.work[name] = details | {"verb": verb, "first": details.get("size")}
        self.add(verb, name, **details | ({"claims": True, "queue": ""} if self.dra else {}))

    def gang(self) -> None:
        """The kinds come as from a shuffled deck, so that a day has many."""
        if not self.deck:
            absent = "queue" if self.dra else "claims"
            self.deck = [name for name, (_, marks) in VARIETIES.items() if absent not in marks]
            self.deck += [name for name in self.deck if "queue" in VARIETIES[name][1]]  # Kueue's come twice
            self.rng.shuffle(self.deck)
        verb, marks = VARIETIES[self.deck.pop()]
        self.submit(verb, **self.shape(verb, marks) | marks)

    def shape(self, verb: str, marks: Mapping[str, Any]) -> dict[str, Any]:
        choice = self.rng.choice
        if verb in ("lws", "raycluster", "rayjob"):
            groups, size = choice(((1, 4), (2, 2), (2, 4), *[(3, 2)] * (not marks)))
            whole = verb == "lws" and self.often(0.5)
            return {"groups": groups, "size": size, "safe": self.often(0.4), "whole": whole}
        details = {"safe": self.often(0.7), "priority": choice(("", "low", "high"))}
        if verb == "jobset":
            return details | {"size": choice((4, 4, 8)), "queue": choice(("", "", "", "main", "checked"))}
        if verb != "job":
            ordered, elastic = (verb == own and self.often(0.5) for own in ("sts", "pytorchjob"))
            return details | {"size": choice((2, 4)), "ordered": ordered, "elastic": elastic}
        if marks.get("queue") == "tas":
            return details | {"size": choice((2, 4, 4, 8))}
        size, oddity = choice((1, 2, 2, 4, 4, 4, 8)), choice([""] * 6 + ["fragile"] * 2)
        if self.often(0.25):  # for nodes that are yet to be labelled, or for more than a rack has
            size, oddity = choice(((2, "picky"), (8, "oversliced")))
        return details | {"size": size} | ({oddity: True} if oddity else {})

    def pod(self) -> None:
        self.submit("pod", gpus=self.rng.choice((1, 1, 4)), priority=self.rng.choice(("", "urgent")))

    def end(self) -> None:
        self.work.pop(name := self.rng.choice(list(self.work)))
        self.add(self.rng.choice(("finish", "finish", "delete")), name)

    def cancel(self) -> None:
        """A service's controller creates the pods again."""
        name = self.one_of(self.named(*_GANGS))
        if again := self.work[name]["verb"] in ("lws", "raycluster", "deployment"):
            self.add("cancel", name, again=again)
        else:
            del self.work[name]
            self.add("cancel", name)

    def target(self) -> dict[str, Any]:
        """A rank, and the node to take if that rank does not run."""
        job = self.rng.choice(self.named(*_GANGS))
        return {"job": job, "rank": self.rng.randrange(1, 9), "otherwise": self.rng.choice(NODES)}

    def close(self) -> None:
        verb = self.rng.choice(("drain", "drain", "cordon", "taint"))
        self.out[name := f"{verb}{len(self.acts)}"] = "reopen"
        effect = self.rng.choice(("NoExecute", "NoSchedule")) if verb == "taint" else ""
        self.add(verb, name, effect=effect, **self.target())

    def fault(self) -> None:
        self.out[name := f"fault{len(self.acts)}"] = "mend"
        kind = self.rng.choice(("xid", "xid", "dead", "verdict"))
        crash = self.rng.choice(("", "before", "after")) if kind != "dead" else ""
        self.add("fault", name, kind=kind, crash=crash, **self.target())

    def reopen(self) -> None:
        name = self.rng.choice(list(self.out))
        self.add(self.out.pop(name), name)

    def evict(self) -> None:
        target = self.target()
        self.add(self.rng.choice(("evict", "crash")), target["job"], rank=target["rank"])

    def changeable(self) -> list[str]:
        elastic = [name for name, one in self.work.items() if one.get("elastic")]
        return self.named("lws", "raycluster", "sts", "deployment") + elastic

    def change(self) -> None:
        work = self.work[name := self.one_of(self.changeable())]
        verb, groups, size = work["verb"], work.get("groups"), work["size"]
        if verb in ("sts", "deployment") and self.often(0.5):
            self.add("roll", name)
        elif not groups:  # by a whole slice
            work["size"] = 3 * work["first"] - size
            self.add("scale", name, size=work["size"])
        elif verb == "raycluster" or self.often(0.4):
            # An exclusive one leaves a rack, or it and another could each wait for the other's.
            counts = (1, 2) if work.get("exclusive") else (1, 2, 3)
            work["groups"] = self.rng.choice([n for n in counts if n != groups and n * size <= 8])
            self.add("scale", name, groups=work["groups"])
        elif groups < 3:
            work["size"] = 6 - size
            self.add("resize", name, size=work["size"], partition=self.rng.randrange(groups + 1))
        else:
            self.add("update", name, partition=self.rng.randrange(3))

    def suspend(self) -> None:
        names = self.named(*_SUSPENDS)
        job = self.work[name := self.one_of([n for n in names if self.work[n].get("resting")] or names)]
        job["resting"] = not job.get("resting")
        self.add("suspend" if job["resting"] else "resume", name)

    def budget(self) -> None:
        self.add("budget", self.target()["job"])

    def leave(self) -> None:
        self.add(verb := self.rng.choice(("kill", "release")))
        self.away, self.away_since = {"kill": "watchdog", "release": "enforce"}[verb], len(self.acts)

    def come_back(self) -> None:
        if self.away == "watchdog" and self.often(0.6):
            self.add("watchdog")
            self.away, self.away_since = "enforce", len(self.acts)
        else:
            self.add("enforce")
            self.away = ""
