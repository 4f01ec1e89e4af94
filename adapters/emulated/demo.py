"""The demo's made-up jobs and faults. What is done about them is up to the controllers."""

from rackward.adapters.emulated.script import Script
from rackward.events.jobs import JobSpec
from rackward.files.faults import Fault
from rackward.files.jobs import Submission

DEMO_RACKS = 10
DEMO_SPEED = 10.0


def demo_script() -> Script:
    jobs = [
        Submission(0, JobSpec(name="llm", nodes=128, priority=10)),
        Submission(20, JobSpec(name="tune", nodes=4, restart_safe=True)),
        Submission(60, JobSpec(name="eval", nodes=1, restart_safe=True)),  # borrows the last spare of r001
        Submission(170, JobSpec(name="moe", nodes=16, priority=5)),  # fits only once `tune` has moved
    ]
    faults = [
        Fault("r001-n03", 40, 280),  # a swap
        Fault("r001-n07", 80, None),  # a reclaim
        Fault("r001-n09", 150, None),  # a slice move
    ]
    return Script(jobs, faults)
