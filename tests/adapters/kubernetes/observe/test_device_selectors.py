"""The CEL selectors that are understood, and those that are left to kube-scheduler."""

import msgspec
import pytest

from rackward.adapters.kubernetes.observe.devices.objects import Device
from rackward.adapters.kubernetes.observe.devices.selectors import read_selector
from support import dra_objects as dra

OWN, MEMORY = "device.attributes['gpu.nvidia.com']", "device.capacity['gpu.nvidia.com'].memory"
GPU = dra.gpu(0)
GPU["attributes"] |= {"index": {"int": 2}, "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"}}


def judge(expression):
    selection = read_selector(expression)
    return selection.test(dra.GPUS, msgspec.convert(GPU, Device)), selection.exact


@pytest.mark.parametrize(
    ("expression", "matches"),
    [
        (f"device.driver == 'gpu.nvidia.com' && {OWN}.type == 'gpu'", True),
        (f"device.driver == 'gpu.nvidia.com' && {OWN}.type == 'mig'", False),
        ('device.driver == "dra.net"', False),
        ('device.attributes["gpu.nvidia.com"]["productName"] == "NVIDIA GB200"', True),
        (f"{OWN}.productName != 'a && b || c'", True),
        (
            f"{OWN}.productName.lowerAscii().matches('^.*gb200.*$')\n&&\n"
            f"({OWN}.index == 0 ||\n{OWN}.index == 2)",
            True,
        ),
        (f"{OWN}.productName.lowerAscii().matches('^.*a100.*$')", False),
        (f"{OWN}.index == 0 && {OWN}.type == 'gpu' || {OWN}.index >= 2", True),
        (f"({OWN}.index < 2) && ({OWN}.type == 'gpu')", False),
        (f"{OWN}.architecture in ['Hopper', 'Blackwell']", True),
        (f"{OWN}.productName.contains('GB300')", False),
        (f"{OWN}.profile == '1g.5gb'", False),
        ("device.attributes['resource.kubernetes.io'].pcieRoot.startsWith('pci0000')", True),
        ("device.attributes['other.example.com'].type == 'gpu'", False),
        (f"{MEMORY}.compareTo(quantity('186Gi')) >= 0", True),
        (f'{MEMORY}.isGreaterThan(quantity("186Gi"))', False),
    ],
)
def test_a_common_selector_is_judged(expression, matches):
    assert judge(expression) == (matches, True)


@pytest.mark.parametrize(
    "expression",
    [
        f"{OWN}.cudaComputeCapability.isGreaterThan(semver('12.0.0'))",
        f"!({OWN}.type == 'mig' && {OWN}.index == 2)",
        f"{OWN}.type == 'mig' && {OWN}.index == 2 ? false : true",
        f"true // && {OWN}.type == 'mig'",
        rf"{OWN}.brand != 'it\'s' || {OWN}.type == 'mig'",
        f"{OWN}.type == 'mig' || has({OWN}.uuid)",
        f"{OWN}.productName.matches('(a+)+$')",
        "(" * 4000 + f"{OWN}.type == 'mig'" + ")" * 4000,
        "",
    ],
    ids=lambda text: text[-40:],
)
def test_any_other_selector_rules_no_device_out(expression):
    assert judge(expression) == (True, False)


def test_what_is_understood_of_a_selector_still_counts():
    assert judge(f"has({OWN}.uuid) && {OWN}.type == 'mig'") == (False, False)
