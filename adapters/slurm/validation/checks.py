"""What `rackward doctor` checks of the means to run tests. It submits no job."""

from collections.abc import Sequence

from rackward.adapters.base.checkup import Check
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.slurm.api import scontrol
from rackward.adapters.slurm.validation import jobs
from rackward.adapters.slurm.validation.folder import obstacle_in
from rackward.adapters.slurm.watch.jobs import own_name
from rackward.events.errors import InputError
from rackward.events.groups import grouped
from rackward.files.hostlist import compress

_JOBS, _OUTPUT = "slurm test jobs", "slurm test output"
# Slurm looks for nodes only once it has admitted the user, the account and the QOS.
_NO_NODES = ("Requested node configuration is not available", "Required node not available")
_OUT = frozenset(("down", "drain", "fail", "not_responding", "no_respond", "future"))


async def check_testing(timeout: float, folder: str, options: Sequence[str]) -> list[Check]:
    try:
        found = await _job_checks(timeout, options)
    except (InputError, RefusedError) as error:
        found = [Check(_JOBS, "failed", str(error), "Check that `sinfo` and `sbatch` work for this user.")]
    passed = Check(_JOBS, "ok", f"Slurm would take a test of each node from {own_name()}. None was run.")
    return [*(found or [passed]), await _output_check(folder)]


async def _job_checks(timeout: float, options: Sequence[str]) -> list[Check]:
    racks, nodes = (await scontrol.read_racks()).racks, await scontrol.read_nodes()
    racked = [nodes[name] for names in racks.values() for name in names if name in nodes]
    reservations = (await scontrol.read_reservations()).values()
    reserved = {name for found in reservations for name in found.nodes}
    free = [node for node in nodes.values() if node.name not in reserved and not node.states & _OUT]
    checks = []
    for partitions, names in grouped((tuple(jobs.shared_partitions([n])), n.name) for n in racked).items():
        where = compress(sorted(names))
        if not partitions:
            found = f"{where}: no partition is up, so no test can start there."
            checks.append(Check(_JOBS, "warning", found, "Put those nodes in a partition that is up."))
            continue
        limits = await jobs.time_limits(partitions, timeout)
        if 60 * (most := max(limits.values())) < timeout:
            found = f"{where}: MaxTime ends a test after {most} minutes, and then it proves nothing."
            checks.append(Check(_JOBS, "warning", found, "Raise MaxTime, or lower the test's timeout."))
        try:
            await jobs.submit(limits, [*options, "--test-only", "--exclusive"], "#!/bin/sh\n")
        except RefusedError as error:
            remedy = f"Let {own_name()} submit there, or name an account or a QOS in test_options."
            if any(words in str(error) for words in _NO_NODES):
                if all(node.partitions.isdisjoint(partitions) for node in free):
                    found = f"{where}: {own_name()} may submit. All are reserved or out of service"
                    checks.append(Check(_JOBS, "ok", f"{found}, so Slurm could not try a test's options."))
                    continue
                remedy = "Check that those nodes have what test_options asks for."
            checks.append(Check(_JOBS, "warning", f"{where}: {error}", remedy))
    return checks


async def _output_check(folder: str) -> Check:
    remedy = f"Set test_output under [backend] to a folder of {own_name()} that the nodes mount too."
    if not folder:
        return Check(_OUTPUT, "warning", "a test's output is not kept, so only its status is known.", remedy)
    if obstacle := await obstacle_in(folder):
        return Check(_OUTPUT, "failed", f"{obstacle}.", remedy)
    return Check(_OUTPUT, "ok", f"only {own_name()} can write to {folder}. The nodes' mounts were not tried.")
