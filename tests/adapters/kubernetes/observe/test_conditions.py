"""Conditions in the words of the EKS node monitoring agent and of NVSentinel."""

import pytest

from rackward.adapters.kubernetes.api.objects import Condition, Node, NodeStatus
from rackward.adapters.kubernetes.observe.fleet import signals_of
from rackward.adapters.kubernetes.options import Options

NO_DCGM = "failed to initialize DCGM: connection refused"


def eks(*reports):
    """The agent keeps every message, and the newest reason."""
    message = "; ".join(text for _, text in reports)
    return Condition(type="AcceleratedHardwareReady", status="False", reason=reports[-1][0], message=message)


def xid(code):
    return f"NvidiaXID{code}Error", f"detected XID-{code} on the instance, review kernel logs."


def sentinel(*lines):
    message = "".join(
        f"ErrorCode:{code} PCI:0002:00:00 kernel: NVRM: Xid (PCI:0002:00:00): {code}, pid=7, {text} "
        "Recommended Action=CONTACT_SUPPORT;"
        for code, text in lines
    )
    return Condition(
        type="SysLogsXIDError", status="True", reason="SysLogsXIDErrorIsNotHealthy", message=message
    )


def judged(condition, **options):
    node = Node(status=NodeStatus(conditions=(condition,)))
    return next((signal.severity for signal in signals_of(node, Options(**options), True)), None)


@pytest.mark.parametrize(
    ("condition", "severity"),
    [
        (eks(("DCGMError", NO_DCGM)), None),
        (eks(("DCGMError", "host engine connection invalid")), None),
        *((eks(xid(code)), None) for code in (8, 13, 31, 39, 70, 94, 137)),
        (eks(xid(121)), "watch"),
        (eks(xid(63)), "drain"),
        (eks(xid(79)), "fatal"),
        (eks(xid(79), ("DCGMError", NO_DCGM)), "fatal"),
        (eks(("DCGMError", NO_DCGM), xid(13)), None),
        (eks(("NvidiaDoubleBitError", "detected 1 double bit error"), xid(13)), "fatal"),
        (eks(("NvidiaDeviceCountMismatch", "")), "fatal"),
        (sentinel((45, "Ch 00000010")), None),
        (sentinel((45, "Ch 00000010"), (119, "Timeout"), (45, "Ch 00000011")), "fatal"),
        (sentinel((145, "RLW_SRC_TRACK Nonfatal XC1")), None),
        (sentinel((74, "NVLink: fatal error detected on link 9(0x1, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)")), None),
        (sentinel((145, "RLW_SRC_TRACK Fatal XC1")), "fatal"),
        (Condition(type="SysLogsSXIDError", status="True", message="SXid (PCI:0000:04:00.0): 13"), "fatal"),
        (Condition(type="GpuMemWatch", status="True", message="Detected XID 31 for GPU 0"), None),
    ],
)
def test_a_condition_is_as_grave_as_the_gravest_of_its_reports(condition, severity):
    assert judged(condition) == severity


def test_an_nvlink_error_in_a_condition_can_be_one_of_the_switch_trays():
    node = Node(status=NodeStatus(conditions=(eks(xid(74)),)))

    assert [signal.fabric for signal in signals_of(node, Options(), True)] == ["nvlink"]


def test_a_site_can_change_the_rule_of_an_xid_or_the_severity_of_a_whole_condition(tmp_path):
    (rules := tmp_path / "rules.toml").write_text('xid-13 = { severity = "drain" }')

    assert judged(eks(xid(13)), rules=str(rules)) == "drain"
    assert judged(eks(xid(13)), signals={"AcceleratedHardwareReady=False": "fatal"}) == "fatal"
