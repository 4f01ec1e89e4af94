"""A gang that is scaled to an uneven size, and a workload with no GPUs."""

import pytest

from support.kube_builtins import stateful_set
from support.kube_site import control_plane, lab, site

__all__ = ["control_plane", "lab", "site"]

pytestmark = pytest.mark.full


def test_owners_are_told_of_a_smaller_last_slice_and_of_a_workload_with_no_gpus(site, lab):
    def running():
        return lab.kubectl("get", "pods").count("Running")

    with site.up():
        site.submit("cpu", 3, gpus=0, slice=3)
        lab.create(stateful_set("db", 4, "Parallel", slice=4))
        lab.wait(lambda: running() == 7, "both to run")
        site.tells("cpu", "request no GPUs")
        site.job("db", "running")

        lab.kubectl("scale", "statefulset", "db", "--replicas=5")

        site.tells("db", "5 pods do not divide into slices of 4")
        lab.wait(lambda: running() == 8, "the added pod to run")
        site.job("db", "running")
