"""Jobs are taken out of Rackward's reservations only on what Slurm says of them at that moment."""

import pytest

from rackward.adapters.base.standalone import Standalone
from rackward.adapters.slurm import backend, marks
from rackward.adapters.slurm.act.reservation_jobs import Attachments
from rackward.state.cluster import Cluster
from support.slurm import slurm_lab

pytestmark = pytest.mark.full


async def test_a_job_that_was_sent_to_its_nodes_after_the_reading_stays_in_their_reservation(monkeypatch):
    with slurm_lab(1, rack_size=2) as lab:
        monkeypatch.setenv("PATH", lab.path())
        sent, idle = (lab.sbatch("--exclusive", "--begin=now+1hour") for _ in range(2))
        name = marks.job_reservation("p", sent)
        lasts = ("StartTime=now", "Duration=UNLIMITED")
        lab.run("scontrol", "create", f"ReservationName={name}", "NodeCnt=1", "Users=root", *lasts)
        for job in (sent, idle):
            lab.run("scontrol", "update", f"JobId={job}", f"Reservation={name}")
        slurm = backend.open_backend(backend.Options(), Standalone(Cluster()))
        attachments = Attachments("p", await slurm.observe(), 60, lambda job: False, lambda job: False)

        mark = marks.write_mark("", marks.JobMark("p", 0, "sent", 1), "")
        lab.run("scontrol", "update", f"JobId={sent}", f"AdminComment={mark}")
        await attachments.apply(slurm._reread)

        assert (lab.job(sent).reservation, lab.job(idle).reservation) == (name, "")
