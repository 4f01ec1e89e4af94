import json

import pytest

from rackward.adapters.gpu.boot_log import read_boot_log
from rackward.adapters.gpu.checking import check_files
from rackward.adapters.gpu.findings import verdict_of
from rackward.adapters.gpu.kernel import read_line, read_log
from rackward.adapters.gpu.rules import load_rules

RULES = load_rules()
XID = "NVRM: Xid (PCI:0009:01:00): "
FELL = f"{XID}79, pid=1, name=train, GPU has fallen off the bus."


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[   12.345678] ",
        "[   12.345678][ T1234] ",
        "[Sun Feb 23 16:24:18 2025] ",
        "[Feb23 16:24] ",
        "[  +0.000123] ",
        "[   12.345678 <    0.000123>] ",
        "<4>[   12.345678] ",
        "2025-01-21T04:41:44,283302+00:00 ",
        "kern  :warn  : 2025-01-21T04:41:44,283302+00:00 ",
        "4,1234,12345678,-;",
        "4,1234,12345678,-,caller=T12;",
        "Feb  3 16:24:18 n1 kernel: ",
        "Feb 23 16:24:18.123456 n1.example kernel: [   12.345678] ",
        "Feb 23 16:24:18 n1 kern.warn kernel: [12.3] ",
        "2025-01-21T04:41:44+0000 n1 kernel: ",
        "Sun 2025-02-23 16:24:18 UTC n1 kernel: ",
        "1740327858.123456 n1 kernel: ",
        "[   12.345678] n1 kernel: ",
        "<4>1 2025-01-21T04:41:44.283Z n1 kernel - - - ",
    ],
)
def test_an_xid_is_read_after_each_prefix_of_the_kernel(prefix):
    finding = read_line(f"{prefix}{FELL}\n", RULES)
    assert (finding.xid, finding.gpu, finding.severity, finding.latched) == (79, "0009:01:00", "fatal", True)


@pytest.mark.parametrize(
    "line",
    [
        f"12,1234,12345678,-;{FELL}",
        f"<12>[   12.3] {FELL}",
        f"user  :warn  : [   12.3] {FELL}",
        f"Feb 23 16:24:18 n1 alice[77]: {FELL}",
        f"Feb 23 16:24:18 n1 alice: kernel: {FELL}",
        f"Feb 23 16:24:18 n1 kernel[77]: {FELL}",
        f"                  {FELL}",  # how the journal shows the second line of anyone's message
        f"[   12.3] audit: exe=/tmp/{FELL}",
        json.dumps({"_TRANSPORT": "syslog", "SYSLOG_IDENTIFIER": "kernel", "MESSAGE": FELL}),
    ],
)
def test_what_user_space_wrote_is_no_xid(line):
    assert read_line(line, RULES) is None
    reading = read_log(f"[ 0.1] Linux\n{line}\n", RULES)
    assert (verdict_of(reading), [finding.rule for finding in reading.findings]) == (
        "healthy",
        ["not-the-kernel"],
    )


def test_the_journal_as_json_is_read():
    assert read_line(json.dumps({"_TRANSPORT": "kernel", "MESSAGE": FELL}), RULES).xid == 79


@pytest.mark.parametrize(
    ("rest", "rule", "severity"),
    [
        ("13, pid=1, name=Xid (PCI:0): 79, Graphics Exception", "xid-13", None),
        ("145, pid=1, name=a, Fatal , RLW_REMAP Nonfatal XC0 i0 Link 00", "xid-145-nonfatal", "watch"),
        ("145, pid=1, name=Nonfatal, RLW_REMAP Fatal XC0 i0 Link 00", "xid-145", "fatal"),
        ("150, pid=1, name=Fatal, MSE Degraded", "xid-150-nonfatal", "watch"),
        ("154, pid=1, name=to 0x2 (, changed from 0x1 (Reset) to 0x0 (None)", "xid-154-none", None),
        ("154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)", "xid-154-reboot", "fatal"),
        (
            "154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain)",
            "xid-154-drain-and-reset",
            "drain",
        ),
    ],
)
def test_the_drivers_words_decide_and_a_process_name_does_not(rest, rule, severity):
    finding = read_line(XID + rest, RULES)
    assert (finding.rule, finding.severity) == (rule, severity)


def test_an_sxid_counts_by_its_first_line():
    start = "[1.0] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, "
    found = [read_line(start + rest, RULES) for rest in ("Fatal, Link 3", "Non-fatal, Link 3", "Data {0x1}")]
    assert [finding and finding.severity for finding in found] == ["fatal", "watch", None]


@pytest.mark.parametrize("text", ["", "hello\n", f"[1.0] up\n[2.0] {XID}13", f"node1: [2.0] {FELL}\n"])
def test_a_log_that_is_cut_or_of_no_known_form_is_unknown(text):
    assert verdict_of(read_log(text, RULES)) == "unknown"


def test_a_flood_of_harmless_lines_does_not_hide_the_fault_after_it():
    reading = read_log(f"{XID}13, Graphics Exception\n" * 10_500 + FELL, RULES)
    assert (len(reading.findings), verdict_of(reading)) == (10_001, "failed")


def test_the_boots_log_is_read_from_a_moment_on_or_said_to_be_unread(tmp_path):
    kmsg = tmp_path / "kmsg"
    assert [finding.rule for finding in read_boot_log(RULES, kmsg=kmsg).findings] == ["kernel-log-unread"]
    kmsg.write_text(f"4,1,5000000,-;{FELL}\n SUBSYSTEM=pci\n4,2,9000000,-;{XID}63, remapped\n")
    assert [finding.xid for finding in read_boot_log(RULES, 0, kmsg).findings] == [79, 63]
    assert [finding.xid for finding in read_boot_log(RULES, 6, kmsg).findings] == [63]


def test_a_saved_log_is_read_past_the_hole_that_a_crash_left(tmp_path):
    path = tmp_path / "kern.log"
    path.write_text("[   11.0] a line that was cut" + "\0" * 300 + f"[   12.0] {FELL}\n")
    assert [finding.rule for finding in check_files([path], RULES).findings] == ["xid-79"]
