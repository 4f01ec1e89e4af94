"""Why a decision was made: a code and its figures in the log, a sentence for people."""

from collections import defaultdict

from msgspec import Struct

# Who asks, when a file is played. Older logs have the second.
PLAYERS = "the faults or jobs file", "the script"

_SENTENCES = {
    # Requests
    "operator": "{who} asked{note}",
    "seeded": "a new log starts with the config's policy",
    "unknown_node": "no node is named {node}",
    "overfilled": (
        "gpus_per_node = {whole} would overfill {count} of the shared nodes: {job} have {used} GPUs of {node}"
    ),
    "unknown_pool": "no pool is named {pool}; the pools are {pools}",
    "several_pools": "it names the pools {pool}, and all of a job runs in one pool",
    "unknown_job": "the job has ended already",
    "unchanged": "{node} is {health} already",
    "still_signalled": "{node} stays {health} while it reports {signals}",
    "left_to_host": "only {host} can end this job",
    # Topology and health
    "reported": "the backend reports it",
    "signal": "{signal}{detail}",
    "debounced": "{signal} lasted {debounce}{detail}",
    "recurrence": "{signal} makes {count} failures in {window}; it stays out until `node return`",
    "signals_cleared": "its signals have cleared",
    "unchecked": "no GPU check has passed since it failed; `node return` skips the check",
    "booting": "its links are not up yet after a boot",
    "rebooted": "the node has booted since",
    "remedied": "its remedy has succeeded",
    "watched": "it has not come again for {watch_for}",
    "clique": "its GPUs report the NVLink domain {clique}",
    "remedy": "it is {health}, and no job is on it{detail}",
    "remedy_void": "the node no longer needs it, or it is not safe to run now",
    "remedy_overdue": "it has not finished within {timeout}",
    "unknown_rack": "no rack is named {rack}",
    "no_window": "{rack} has no maintenance window",
    "window_due": "its time has come",
    "maintenance": "{rack} has a maintenance window",
    "source_lost": "{source} does not answer{detail}",
    "source_synced": "{source} answers again",
    "incident": "{count} nodes failed within {window}",
    "incident_over": "no new fault for {window}",
    "breaker": "{count} of {size} nodes failed within five minutes; `resume` acts on those verdicts",
    "stands_alone": "no other node failed within {window}, so it is no part of the burst",
    "ran_on": "it ran on through verdicts that the breaker doubted, and those nodes are back",
    "breaker_over": "{count} of {size} nodes are failed, too few to keep the breaker tripped",
    "nvlink_switch": (
        "{count} nodes of {rack} had NVLink errors, each within {window} of another, "
        "so its switch trays are at fault"
    ),
    "network_switch": (
        "{count} nodes had faults of network ports, each within {window} of another, so a switch is at fault"
    ),
    "quarantine": "it has had {count} faults in {span}; it is quarantined for {lasts} or until `node return`",
    "quarantine_over": "its quarantine is over",
    # The site's test
    "to_prove": "{why}; it takes work once its test has passed",
    "maintenance_over": "{rack} is out of maintenance",
    "not_tested": "no node of pool {pool} is being proved now, so it returns untested",
    "job_on_it": "a job is on it, so it returns untested",
    "still_proving": "{node} is proving already; `node return --untested` skips its test",
    "is_proving": "it is proving",
    "test_asked": "an operator asked for it",
    "spare_untested": "it is a spare, and has not been tested for {every}",
    "test_in_doubt": "the test keeps failing, so it is tried on nodes that are in service",
    "test_passed": "its test passed{detail}",
    "test_failed": "its test failed{detail}",
    "test_inconclusive": "its test proved nothing{detail}",
    "test_overdue": "no result came within {timeout}",
    "test_gives_way": "a job needs the node",
    "test_can_wait": "another node needs a test more than this spare",
    "test_unwanted": "the node can no longer be tested",
    "test_broken": "the test failed on {count} nodes in a row, and passed on none{detail}",
    "test_never_runs": "the test proved nothing on {count} nodes in a row{detail}",
    "rack_test_broken": (
        "`rack_command` fails on nodes in service too, so {rack} goes on without that test{detail}"
    ),
    "rack_test_never_runs": (
        "`rack_command` proves nothing in several racks, so {rack} goes on without that test{detail}"
    ),
    "test_void": "the test that failed it is broken",
    "test_works": "the test has passed on {node}",
    "rack_halved": "a larger group of {rack} has failed",
    "fails_with_others": "its test failed beside nodes of {rack} that pass without it{detail}",
    "rack_passed": "its nodes have passed the test of {rack}",
    "no_partner": "no other node of {rack} is idle to be tested with it",
    "rack_split": (
        "the nodes of {rack} fail together and pass in smaller groups, "
        "so they may not be one NVLink domain{detail}"
    ),
    "rack_fails": "every group of {rack} fails, so its switch trays or `rack_command` are at fault{detail}",
    "no_test": "the policy has no test: add [validation] to the config, and run `policy apply`",
    "tests_not_run": "pool {pool} is paused, released or only observed, so no test is run there",
    "not_idle": "{node} is not idle: {job} has it",
    "return_first": "{node} is {health}; `node return {node}` tests it before it takes work",
    "in_doubt": "{node} is tested once its signal or its remedy has ended{detail}",
    # Admission
    "slice_asked": "the job asked for this slice",
    "slice_of_rule": "a rule sets this slice",
    "slice_of_class": "class {name} sets this slice",
    "slices_of_roles": "the slice is chosen for each role separately",
    "slice_by_size": "the largest divisor of its size that is at most max_slice",
    "fewest_racks": "it names no slice, so it is kept in as few racks as can hold it",
    "no_spares": (
        "a slice of {slice} in a rack of {rack_size} leaves no room for the spares, so it has no spares; "
        "a smaller slice would have them"
    ),
    "cut_to_fit": "it names no slice, and pool {pool} can hold it only in these",
    "cut_to_fit_no_spares": "it names no slice, and pool {pool} can hold it only in these, with no spares",
    "name_in_use": "a job named {name} is queued or running; cancel it or choose another name",
    "unknown_class": "no workload class is named {name}; the classes are {classes}",
    "not_a_multiple": (
        "{role}{nodes} nodes are not a multiple of slice {slice}; ask for a slice of {instead}"
    ),
    "slice_too_large": (
        "{role}slice {slice} is above max_slice {max_slice}: it leaves {left} spares in a rack of "
        "{rack_size}, so {cost}; ask for {instead}"
    ),
    "larger_than_rack": "{role}{rule} keeps {slice} nodes in one rack, and a rack has {rack_size}",
    "never_fits": (
        "it needs {slices} x {slice} nodes{spread}; pool {pool}, when empty, has room for {room}{detail}"
    ),
    "too_few_nodes": "it needs {nodes} nodes, and pool {pool} has only {size}",
    "slices_never_fit": (
        "it needs {slices} nodes{spread}; pool {pool} cannot take them all, even empty{detail}"
    ),
    "roles_never_fit": (
        "its roles need {slices} nodes{spread}; pool {pool} cannot take them all, even empty{detail}"
    ),
    "no_gpu_sharing": (
        "nothing on {host} would keep jobs that share a node to their own GPUs; "
        "leave out --gpus, and it gets a whole node"
    ),
    "other_pool": "only pool {pool} has nodes that it may use",
    # Placement
    "fullest_racks": "the fullest racks that take its slices",
    "packed": "the fullest node that has its GPUs free",
    "scattered": "the first free nodes",
    "host_placed": "{host} runs it there",
    "host_requeued": "{host} took it off its nodes",
    "exited": "it exited: {outcome}{detail}",
    "not_started": "it did not start within {timeout}{detail}",
    "lost_before_start": "it lost {node} before it had started",
    "retry": "it did not start last time, and may now try again",
    "waited": "it has waited {waited}; {busy} busy nodes must clear",
    "clears_sooner": (
        "it has waited {waited}; {busy} busy nodes must clear, and by their jobs' time limits or ages "
        "they will do so sooner than the fewer in other racks"
    ),
    "hold_over": "the job no longer waits first in line",
    "roomiest": "no other rack has more room for a slice",
    "reserve_needed": "{job} does not fit the pool without it",
    "no_rack_to_reserve": "the other racks are held for a job, or have too few healthy nodes",
    "no_reserve": "reserve_racks is 0, or hot_swap is off",
    "spares_outranked": "at priority {priority}, it outranks every job that the spares of {racks} protect",
    "spares_after_wait": "it has waited {waited}, and only the spares of {racks} were in its way",
    "spares_after_fault": "a fault has stopped it, and only the spares of {racks} were in its way",
    "spares_after_resize": "it had nodes before its resize, and only the spares of {racks} were in its way",
    "spares_closed": "it no longer needs them, or they would no longer start it",
    # Repair
    "onto_spares": "{why}, and the spares of {rack} give way to it",
    "taken": "other work ({by}) is on {node}",
    "node_closed": "rank {rank} cannot start on {node}, which takes no new work{detail}",
    "rank_not_started": "rank {rank} did not start on {node} within {timeout}{detail}",
    "crashed_with_fault": "it stopped within {window} of a fault on one of its nodes",
    "idle_node": "{node} was idle in {rack}",
    "shared_node": "{node} had its GPUs free",
    "standby": "{node} is its standby",
    "launcher": "its launcher has started the rank on its standby {node}",
    "launcher_silent": "its launcher has not been heard from for {timeout}",
    "launcher_lost": "its launcher has gone down with the node that ran the batch script",
    "no_standby": "it has no standby left in {rack}",
    "kept_too_long": "it has not started within {timeout}, so its nodes are kept no longer",
    "nodes_changed": "the nodes that it can have are no longer the same",
    "not_swapped": "its launcher has not swapped the lost rank within {window}",
    "reclaim": "{job} needs the spares of {rack} back",
    "drain": "{node} is draining",
    "no_spare": "{rack} has too few spares ({has} idle, {needs} needed)",
    "to_reserve": "{rack} cannot mend the slice of {job}, and only {reserve}, of the reserve, has room",
    "rack_incident": "{rack} has an incident",
    "split_slice": "its slice lies in several racks",
    "resized_by": "{who} has done so",
    "goes_without": "{why}; its least size is {least}",
    "no_other_rack": "{why}, and no other rack has room",
    "still_on": "it is still on {nodes}, which it must leave too",
    "room_to_grow": "there is room for {added} of the {missing} nodes that it lacks",
    "no_stop": "the job has just saved, or carries on as it is",
    "no_checkpoint": "{job} has not saved when it was expected to",
    "starts_small": "there is room for {nodes} of its {asked} nodes, and it can start with {least}",
    "no_room": "{rack} cannot replace {needs} of its nodes, and no other rack takes a slice of {slice}",
    "survivors_protected": "{rack} has no node for it, and its other ranks may not be stopped{detail}",
    "no_hot_swap": "it lost a node, and hot_swap is off",
    "no_repair_in_sight": "{rack} has too few healthy nodes to repair it, and other jobs wait",
    "degraded_too_long": "it was degraded for {timeout}",
    "not_acting": "Rackward has stopped acting in pool {pool}",
    # Hangs
    "hung_evidence": "it made no step for {silence}{detail}",
    "hung_learned": "it made no step for {silence}, past the limit learned from it{detail}",
    "hung_hang_after": "it made no step for {silence}, past its hang-after{detail}",
    "culprit": "it held up the job{detail}",
    "after_hang": "it was stopped for a hang",
    "hang_in_doubt": "it may have gone on before it could be stopped, so the stop is called off",
    "hangs_on": "it hung again, and its last {count} restarts had gained no step{detail}",
    # Plans
    "defrag": "it clears {racks} for {job}, at a cost of {cost} node-minutes",
    "overdue": "it did not stop within {allowed}",
    "cannot_save": "it has lost {node}, so it can no longer save",
    "all_stopped": "every job in the way has stopped",
    "job_changed": "{job} no longer needs it",
    "node_unusable": "{node} can no longer be used",
    "unconfirmed": "{job} did not confirm its checkpoint",
    "not_stopped": "{job} could not be stopped",
    "unattended": "the deadline for {job} passed in an outage, so it may not have been told to save",
    "restored": "{who} restored the log up to sequence {seq}, of {at}, so its state may be stale{note}",
    "rack_renamed": "nodes of {old} are now in {rack}, which joins pool {pool} so that they stay observed",
    "history_lost": (
        "the log had reached sequence {reached} and has lost commits since, "
        "so a pause or a verdict may be forgotten"
    ),
    "superseded": "its nodes would no longer complete the slice",
}


def job_called(name: str) -> str:
    """A job's name for a sentence. Slurm's are numbers, which alone would read as counts."""
    return f"job {name}" if name[:1].isdigit() else name


class Reason(Struct, frozen=True, omit_defaults=True):
    code: str
    data: dict[str, str | int | float] = {}

    @property
    def text(self) -> str:
        """A code from a later version still reads, as its name and figures."""
        sentence = _SENTENCES.get(self.code)
        if sentence is None:
            return " ".join([self.code, *(f"{key}={value}" for key, value in self.data.items())])
        shown: defaultdict[str, object] = defaultdict(str, {"host": "the scheduler", **self.data})
        for key in self.data.keys() & ("job", "by"):
            shown[key] = ", ".join(map(job_called, str(shown[key]).split(", ")))
        for key in ("note", "detail"):
            if shown.get(key, "") != "":
                shown[key] = f": {shown[key]}"
        if "role" in self.data:
            shown["role"] = f"in role {shown['role']}, "
        return sentence.format_map(shown)


def because(code: str, /, **data: str | int | float) -> Reason:
    if code not in _SENTENCES:
        raise KeyError(code)
    return Reason(code, {key: value for key, value in data.items() if value != ""})
