import json
from functools import partial
from itertools import zip_longest

import pytest

from rackward.adapters.base.validation import Ran
from rackward.adapters.signals.burn_in.judge import Judgement, judge
from support.burn_in import (
    NO_ECC,
    NO_ENGINE,
    NO_LIBRARY,
    PERSISTENCE,
    REMAP,
    diag_json,
    diag_table,
    nccl,
    nccl_json,
    nvbandwidth,
    nvbandwidth_json,
)
from support.shared import shared_data

each_diag = pytest.mark.parametrize(
    "diag",
    [partial(diag_json, version=n) for n in (2, 3, 4)] + [partial(diag_table, version=n) for n in (3, 4)],
    ids=["json-2", "json-3", "json-4", "table-3", "table-4"],
)
each_nvbandwidth = pytest.mark.parametrize("copies", [nvbandwidth, nvbandwidth_json])
UNSET = (("Fail", PERSISTENCE), "Pass")


def judged(output, status=0, nodes=1, **limits):
    return judge(Ran(status, output), nodes=nodes, **limits)


def result(*arguments, **limits):
    return judged(*arguments, **limits).result


@pytest.mark.parametrize(
    ("status", "expected"),
    [(0, "passed"), (1, "failed"), (226, "failed"), (-9, "failed"), (None, "failed")]
    + [(status, "inconclusive") for status in (126, 127)],
)
def test_unknown_output_goes_by_the_exit_status(status, expected):
    assert result("the diagnostic says FAILED\n", status) == expected


def test_a_launcher_that_could_not_start_the_tool_blames_nobody():
    assert result("slurmstepd: error: execve(): dcgmi: No such file or directory\n", 2) == "inconclusive"
    assert result("There are not enough slots available in the system\n", 1) == "inconclusive"


def test_output_that_could_not_be_read_passes_only_if_no_bandwidth_is_asked_of_it():
    assert judge(Ran(0, unread="gone"), nodes=1).result == "passed"
    assert judge(Ran(0, unread="gone"), nodes=1, min_bandwidth=100).result == "inconclusive"
    assert judge(Ran(226, unread="gone"), nodes=1).result == "inconclusive"
    assert judge(Ran(1, unread="gone"), nodes=1).result == "failed"


@each_diag
def test_dcgm_names_the_test_and_the_gpu_that_failed_whatever_the_status(diag):
    assert result(diag()) == "passed"
    failed = judged(diag(memory=("Pass", "Fail")))
    assert failed == Judgement("failed", "dcgmi diag: memory on GPU 1 failed")


@each_diag
def test_persistence_mode_is_no_fault_and_hides_none(diag):
    assert judged(diag(UNSET), 226) == Judgement("passed", "dcgmi diag: persistence mode is off")
    assert result(diag((("Fail", PERSISTENCE), ("Fail", REMAP))), 226) == "failed"
    assert result(diag(UNSET, ("Fail", "Pass")), 226) == "failed"


def test_persistence_mode_excuses_only_the_status_that_dcgm_gives_for_it():
    assert result(diag_json(UNSET), 1) == "inconclusive"
    assert result(diag_json(UNSET), 205) == "failed"
    assert result(diag_json(UNSET) + nccl(), 1) == "failed"
    assert result(diag_json(UNSET), None) == "failed"


@each_diag
def test_dcgm_proves_nothing_of_hardware_that_it_skipped(diag):
    assert result(diag(UNSET, ("Skip", "Skip")), 226) == "inconclusive"
    assert "GPU 1" in judged(diag(memory=("Pass", ("Skip", NO_ECC)))).detail
    assert result(diag(memory=("Pass", ("Skip", NO_ECC)))) == "inconclusive"
    assert result(diag((("Fail", NO_LIBRARY), "Pass"), ()), 226) == "inconclusive"


@each_diag
def test_level_1_passes_and_says_how_little_it_tested(diag):
    assert judged(diag(memory=())) == Judgement("passed", "dcgmi diag: its software checks only")


def test_a_narrow_pcie_link_is_a_fault_though_dcgm_files_it_under_set_up():
    assert result(diag_json(memory=(("Fail", (46, "GPU 0 is running at PCI link width 8X")),))) == "failed"


def test_dcgm_that_could_not_run_blames_nobody_unless_a_gpu_is_lost():
    error = "Error: Unable to complete diagnostic for group 1. Return: ({}) : why\n"
    assert result(NO_ENGINE, 255) == "inconclusive"
    for form in (str, lambda text: json.dumps({"DCGM Diagnostic": {"runtime_error": text}})):
        assert result(form(error.format(-34)), 222) == "inconclusive"
        assert result(form(error.format(-18)), 238) == "failed"


def test_each_of_dcgms_iterations_counts():
    runs = [json.loads(diag_json()), json.loads(diag_json(memory=("Fail", "Pass")))]
    assert result(json.dumps({"Overall Result": "Fail", "iterations": runs})) == "failed"
    assert result(json.dumps({"version": "4"} | runs[1])) == "failed"


@pytest.mark.parametrize("collective", [nccl, nccl_json])
def test_nccl_goes_by_its_values_and_its_peak(collective):
    assert judged(collective()) == Judgement("passed", "nccl-tests: peak bus bandwidth 480 GB/s", 480)
    assert result(collective(wrong=3)) == "failed"
    assert result(collective(), min_bandwidth=480) == "passed"
    assert result(collective(), min_bandwidth=481) == "failed"


def test_nccls_older_and_wider_rows_are_read():
    head = "#  size  count  type  redop  time  algbw  busbw  error\n"
    old = "  1073741824  268435456  float  sum  8109  132.41  231.72  2e-07  8109  132.40  231.70  2e-07\n"
    half = "  8109.1  132.41  231.72  0  1.0  2.0  3.0  4.0"
    for row in (old, f"  1073741824  268435456  bfloat16  none  -1{half}{half}  2026-03-14 09:30:00\n"):
        assert judged(head + row) == Judgement("passed", "nccl-tests: peak bus bandwidth 231.72 GB/s", 231.72)


@pytest.mark.parametrize(
    ("peers", "floor", "expected"),
    [
        ([480, 470, 490], 0, "failed"),
        ([480, 470, 490], 100, "passed"),
        ([220, 230, 900], 0, "passed"),
        ([480], 0, "passed"),
        ([100, 480, 900], 0, "passed"),
        ([0, 0, 0, 480, 470], 0, "failed"),
    ],
)
def test_with_no_floor_bandwidth_is_held_against_peers_that_agree(peers, floor, expected):
    assert result(nccl(200), peers=peers, min_bandwidth=floor) == expected


def test_an_absurd_bandwidth_never_passes_unless_the_floor_allows_it():
    assert result(nccl(0.03)) == result(nccl(0.03), peers=[0.03] * 5) == "inconclusive"
    assert result(nccl(0.03), peers=[480, 480]) == "failed"
    assert result(nccl(0.03), min_bandwidth=0.01) == "passed"


def test_one_gpu_and_small_messages_are_not_slow():
    assert result(nccl(0, hosts=["n1"]), min_bandwidth=100, peers=[480, 480]) == "passed"
    assert result(nccl(0.03, size=1024), peers=[480, 480]) == "passed"
    assert result(nccl(0.03, size=1024), min_bandwidth=100) == "inconclusive"


def test_a_test_of_several_nodes_that_ran_on_one_proves_nothing():
    assert result(nccl(), nodes=2) == "inconclusive"
    assert result(nccl(hosts=["n1", "n2"]), nodes=2) == "passed"


def test_an_error_of_cuda_or_nccl_goes_by_what_it_is_and_when_it_came():
    error = "n1: Test {} failure common.cu:891 '{}'\n".format
    begun = nccl().partition("# Out")[0]
    assert result(error("CUDA", "no CUDA-capable device is detected"), 2, nodes=2) == "inconclusive"
    assert result(error("CUDA", "uncorrectable ECC error encountered"), 2) == "failed"
    assert result(error("NCCL", "unhandled system error"), 3) == "inconclusive"
    assert result(error("NCCL", "unhandled system error"), 3, nodes=2) == "failed"
    assert result(begun + "  64  16  float  sum  -1" + error("NCCL", "remote process exited")) == "failed"


@each_nvbandwidth
def test_nvbandwidth_is_as_fast_as_its_slowest_pair_of_gpus(copies):
    assert judged(copies(), min_bandwidth=700).bandwidth == 800
    assert result(copies(), min_bandwidth=700) == "passed"
    for floor in (0, 700):
        slow = judged(copies(lambda *pair: pair == (1, 3)), min_bandwidth=floor)
        assert slow.result == "failed" and "GPUs 1 and 3 copy at 90 GB/s" in slow.detail
    assert result(copies(lambda *pair: pair == (1, 3)), min_bandwidth=80) == "passed"


@each_nvbandwidth
def test_a_slow_fabric_between_two_nodes_and_a_slow_link_to_the_host_are_found(copies):
    assert "32 of 56 are slow" in judged(copies(lambda row, column: row // 4 != column // 4, 8)).detail
    assert "GPU 2 and the host" in judged(copies(host=(200, 200, 100, 200))).detail


def test_nvbandwidth_that_copied_wrongly_fails_and_one_that_did_not_start_blames_nobody():
    banner = "nvbandwidth Version: v0.8\n"
    no_gpu = "[CUDA_ERROR_NO_DEVICE] no CUDA-capable device is detected in expression cuInit(0) in main\n"
    assert result(banner + no_gpu, 1) == result(banner + "Waived: \n") == "inconclusive"
    assert result(nvbandwidth() + " Invalid value when checking the pattern at 0x7f\n") == "failed"


@pytest.mark.parametrize("whole", [diag_json(), diag_table(), nccl(), nccl_json(), nvbandwidth_json()])
def test_output_that_is_cut_off_does_not_pass(whole):
    assert {result(whole[:end]) for end in range(250, len(whole) - 40, 7)} == {"inconclusive"}
    assert result(whole[: len(whole) // 2], -11) == "failed"


def test_a_matrix_that_is_cut_off_does_not_pass():
    assert result(nvbandwidth().rpartition("SUM")[0]) == "inconclusive"


@pytest.mark.parametrize(
    "prefix",
    ["", " {}: ", "node-{}: ", "[1,{}]<stdout>:", "[pod/test-{}/main] 2026-03-14T09:30:00.123456789Z "],
)
def test_every_tool_of_a_script_counts_on_every_node_whose_lines_are_mixed(prefix):
    def run(*outputs):
        if not prefix:
            return "".join(outputs)
        labelled = [[prefix.format(n) + line for line in out.splitlines()] for n, out in enumerate(outputs)]
        return "".join(f"{line}\r\n" for lines in zip_longest(*labelled) for line in lines if line)

    good = [diag_json(), diag_table(), nccl(), nvbandwidth(), nvbandwidth_json()]
    failing = ("Pass", "Fail")
    bad = [diag_json(memory=failing), diag_table(memory=failing), nccl(90)]
    bad += [copies(lambda *pair: pair == (0, 1)) for copies in (nvbandwidth, nvbandwidth_json)]
    script = "echo\n".join(good)
    assert judged(run(script, script), min_bandwidth=400).bandwidth == 480
    assert result(run(script, script), min_bandwidth=400) == "passed"
    for one, other in zip(good, bad, strict=True):
        assert result(run(script.replace(one, other), script), min_bandwidth=400) == "failed"


def test_the_detail_quotes_nothing_and_is_short():
    secret = "hunter2"
    outputs = [
        diag_json(memory=[("Fail", (52, secret))] * 99).replace("memory", secret),
        "".join(diag_table(memory=["Pass"] * gpu + [("Fail", (52, secret))]) for gpu in range(40)),
        f"Error: Unable to complete diagnostic {secret}\n",
        f"{secret}: Test NCCL failure {secret} '{secret}'\n",
        nccl(0.03, hosts=[secret] * 2),
        nccl_json(wrong=1),
        secret,
    ]
    for detail in (judged(output, 1).detail for output in outputs):
        assert secret not in detail and 0 < len(detail) <= 400 and detail.isprintable()


@pytest.mark.parametrize(
    ("name", "status", "expected", "bandwidth"),
    [
        ("dcgm-4.5-gb10-level2.json", 226, "passed", 0),
        ("dcgm-old-level1-fail.json", 226, "passed", 0),
        ("dcgm-1.7-per-gpu-fail.json", 226, "failed", 0),
        ("nccl-a100-1node.txt", 0, "passed", 231.72),
        ("nccl-h100-2node-efa.txt", 0, "passed", 487.26),
        ("nccl-a100-slow-sockets.txt", 0, "failed", 0.03),
        ("nvbandwidth-gb200-2node.txt", 0, "passed", 797.65),
    ],
)
def test_captures_with_the_status_that_their_tool_gives(name, status, expected, bandwidth):
    found = judged(shared_data(f"burn-in/{name}").read_text(), status, min_bandwidth=200)
    assert (found.result, found.bandwidth) == (expected, bandwidth)


def test_output_past_the_limit_is_not_read():
    assert "larger than 16 MiB" in judged(nccl() + " " * 2**24).detail
