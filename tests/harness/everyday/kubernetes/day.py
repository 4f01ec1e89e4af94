"""Plays a seed's acts on a control plane of its own, and then sees all work to its end."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from everyday.frame import Act, Run
from everyday.kubernetes import acts as fleet
from everyday.kubernetes.checker import DEADLINE, Checker
from everyday.kubernetes.manifests import KINDS
from everyday.kubernetes.people import FAIL_OPEN_AFTER, People
from everyday.kubernetes.record import Record, Scene, Work, taints_of
from everyday.kubernetes.site import site_for
from everyday.kubernetes.watch import Watch
from everyday.sidecar import Sidecar

_SETTINGS = f"""
mode = "enforce"
[policy]
rack_size = {fleet.RACK_SIZE}
max_slice = {fleet.SLICE}
protect_from = {fleet.SLICE}
spares = {fleet.SPARES}
checkpoint_time = 1
restart_time = 1
debounce = 1
boot_grace = 0
fault_window = 5
defrag_after = 2
hold_after = 4
move_cooldown = 5
start_timeout = 60
degraded_timeout = 10
fail_open_after = {FAIL_OPEN_AFTER}
[backend]
kind = "kubernetes"
admission_check = true
"""
_BACK_OFF = 200.0  # the Job controller waits 10 s to replace a pod, and twice as long each time


def play(acts: Sequence[Act], folder: Path, rackward: Sidecar | None) -> Run:
    with ExitStack() as stack:
        lab, real = stack.enter_context(site_for(acts, bool(rackward)))
        stack.callback(shutil.copy, lab.folder / "audit.log", folder)
        checker = Checker(Record())
        watch = Watch(lab, checker, rackward, stack.enter_context((folder / "timeline.txt").open("w")))
        people = People(lab, watch, checker, rackward)
        if rackward:
            kubeconfig = lab.chart_kubeconfig(
                mode="enforce", watchdog={"ungate": True}, admissionCheck={"enabled": True}
            )
            rackward.configure(f'{_SETTINGS}kubeconfig = "{kubeconfig}"\n', lab.env)
            stack.callback(rackward.kill)
            people.enforce()
        with watch.running():
            diary = [_perform(act, people, watch, checker) for act in acts]
            _close_the_day(people, watch, checker)
    counts = [f"{count} {what}" for what, count in checker.counts.items()]
    programs = ", ".join(name for name in real if real[name]) or "none"
    summary = f"{', '.join(counts)}; real controllers: {programs}"
    ran = {fleet.variety(act.verb, act.details) for act in acts if act.subject in checker.ran_whole}
    return Run(list(checker.findings.values()), diary, summary, frozenset(fleet.VARIETIES.keys() - ran))


def _perform(act: Act, people: People, watch: Watch, checker: Checker) -> str:
    began = watch.now
    watch.write(str(act))
    if act.verb in KINDS:
        outcome = people.submit(act.verb, act.subject, **act.details)
    else:
        outcome = getattr(people, act.verb)(*filter(None, [act.subject]), **act.details)
    watch.pause(act.pause)
    if act.pause >= 1:
        _settle(watch, checker)
    return f"{began:6.1f} {act}" + (f": {outcome}" if outcome else "")


def _settle(watch: Watch, checker: Checker) -> None:
    """Each doubt passes, or becomes a finding, before a later act can hide it."""
    watch.until(lambda: not checker.doubts, 2 * DEADLINE)


def _close_the_day(people: People, watch: Watch, checker: Checker) -> None:
    """With the fleet whole again, whatever runs comes to its end. So all work must get its turn."""
    record = checker.record
    watch.write("the day ends")
    people.enforce()
    watch.pause(2)
    _settle(watch, checker)
    people.mend(*(name for name, trouble in record.troubles.items() if trouble.kind == "fault"))
    for name in list(record.troubles):
        people.reopen(name)
    if any(work.asked.get("picky") for work in record.work.values()):
        people.label()
    for work in record.work.values():
        if work.asked.get("oversliced"):
            people.delete(work.name)
        elif work.suspended and not work.ended:
            people.resume(work.name)

    def left(scene: Scene) -> list[Work]:
        return [work for work in record.work.values() if not work.ended and not scene.has_ended(work)]

    def running() -> list[Work]:
        return list(filter((scene := watch.scene()).runs_whole, left(scene)))

    def progress() -> bool:
        return bool(running()) or not left(watch.scene())

    while left(watch.scene()):
        watch.until(lambda: progress() or not _backs_off(watch.scene(), record), _BACK_OFF)
        if not watch.until(progress, 2 * DEADLINE):
            for work in left(scene := watch.scene()):
                text = f"{work.name} did not get to run whole on the mended fleet: {_describe(scene, work)}"
                checker.find("stuck", work.name, text)
                people.delete(work.name)
        for work in running():
            checker.counts["workloads seen to their end"] += 1
            checker.ran_whole.add(work.name)  # it may end before the checker looks again
            people.finish(work.name)
    watch.pause(1)
    _settle(watch, checker)

    def fenced() -> list[str]:
        return sorted(name for name, node in watch.scene().nodes.items() if taints_of(node))

    if not watch.until(lambda: not fenced(), DEADLINE):
        checker.find("stuck", "nodes", f"{fenced()} stayed tainted on a mended and empty fleet")


def _backs_off(scene: Scene, record: Record) -> bool:
    """Whether a Job that has lost a pod is yet to get the next."""
    return any(
        not scene.object_of(work)["spec"].get("suspend") and len(scene.pods_of(work)) < work.asked["size"]
        for work in record.work.values()
        if work.kind == "Job" and not work.ended and not scene.has_ended(work)
    )


def _describe(scene: Scene, work: Work) -> str:
    pods = scene.pods_of(work)
    gated = sum(bool(pod["spec"].get("schedulingGates")) for pod in pods)
    running = sum(pod["status"]["phase"] == "Running" for pod in pods)
    return f"of its {len(pods)} pods, {running} run and {gated} are gated; {len(scene.idle)} nodes are idle"
