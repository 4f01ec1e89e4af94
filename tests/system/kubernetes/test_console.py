"""The console in a real Chromium, beside a real Kubernetes control plane."""

import pytest

from support.console_views import tour
from support.kube_site import changes, control_plane, lab, site

__all__ = ["control_plane", "lab", "site"]


@pytest.mark.full
def test_each_view_shows_a_swap_of_a_pod_live_and_saved(site, lab):
    with site.up():
        before = site.train("llm")
        lab.gpu_fault(before[5])
        [spare] = changes(before, site.runs_again("llm", without=before[5])).values()

        tour(site.cli, before[5], spare, "swap")
