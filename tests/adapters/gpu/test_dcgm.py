import pytest

from rackward.adapters.gpu.dcgm import Sample, _parse, read_dcgm
from rackward.adapters.gpu.findings import verdict_of
from rackward.adapters.gpu.rules import load_rules

RULES = load_rules()


def page(host="n1", **fields):
    fields = {"ROW_REMAP_FAILURE": 0} | fields
    labels = f'gpu="0",pci_bus_id="00000008:06:00.0",Hostname="{host}"'
    lines = [
        f"DCGM_FI_DEV_{name}{{{labels}}} {value}\n" for name, value in fields.items() if value is not None
    ]
    return "".join(lines).encode()


def news(*pages):
    reading, seen = None, []
    for data in pages:
        reading = read_dcgm(data, RULES, reading)
        seen.append([finding.rule for finding in reading.findings])
    return seen


def test_only_a_change_of_the_xid_gauge_is_news():
    pages = [page(XID_ERRORS=code) for code in (None, 79, 79, 2147483632, 79, 48, 0)]
    assert news(*pages) == [[], ["xid-79"], [], [], [], ["xid-48"], []]


def test_an_old_xid_counts_with_no_earlier_reading_and_not_after_an_unknown_one():
    assert news(page(XID_ERROR=79)) == [["xid-79"]]
    assert news(b"", page(XID_ERROR=79)) == [[], []]


def test_a_newly_remapped_row_drains():
    assert news(*(page(UNCORRECTABLE_REMAPPED_ROWS=rows) for rows in (2, 2, 3))) == [[], [], ["row-remapped"]]


@pytest.mark.parametrize("blank", [2147483632, 2147483635, 9223372036854775794, "140737488355330.0", "NaN"])
def test_a_blank_is_neither_a_fault_nor_zero(blank):
    assert verdict_of(read_dcgm(page(ROW_REMAP_FAILURE=blank, ECC_DBE_VOL_TOTAL=blank), RULES)) == "unknown"


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        ({"ROW_REMAP_FAILED": 1}, "row-remap-failure"),
        ({"ECC_DBE_VOL_TOTAL": 1}, "ecc-uncorrectable"),
        ({"CLOCKS_EVENT_REASONS": 0x48}, "thermal-slowdown"),
        ({"FABRIC_MANAGER_STATUS": 4}, "fabric-unhealthy"),
    ],
)
def test_each_field_has_its_rule(fields, rule):
    assert [(f.rule, f.gpu) for f in read_dcgm(page(**fields), RULES).findings] == [(rule, "0008:06:00")]


@pytest.mark.parametrize("data", [page(GPU_TEMP=30)[:-12], page(XID_ERRORS=136)[:-2], page() + page("n2")])
def test_a_page_that_is_cut_or_of_two_hosts_is_unknown(data):
    assert verdict_of(read_dcgm(data, RULES)) == "unknown"


def test_a_label_can_hold_anything():
    data = rb'DCGM_X{pod="a\"} 79, gpu=\"3",gpu="0"} 1.5e1 1700000000' + b"\n"
    assert _parse(data) == [Sample("DCGM_X", {"pod": 'a"} 79, gpu="3', "gpu": "0"}, 15.0)]
