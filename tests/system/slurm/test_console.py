"""The console in a real Chromium, beside a real slurmctld."""

import pytest

from support.console_views import tour


@pytest.mark.full
def test_each_view_shows_a_repair_by_slurm_live_and_saved(small_site):
    site = small_site
    with site.up():
        job = site.train(site.slice)
        before = site.protects(job)
        failed = min(before)
        site.fail(failed)
        [spare] = site.runs_again(job, without=failed) - before
        site.sees(job, "running")

        tour(site.cli, failed, spare, "requeue")
