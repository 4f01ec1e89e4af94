"""The observed state of Slurm: one whole reading of its nodes, reservations and jobs."""

import math
import time
from collections.abc import Mapping

from msgspec import Struct

from rackward.adapters.slurm.api.config import SlurmConfig
from rackward.adapters.slurm.api.scontrol import Reservation, SlurmJob, SlurmNode


class Observed(Struct, frozen=True):
    racks: Mapping[str, tuple[str, ...]]
    switches: Mapping[str, str]
    rack_of: Mapping[str, str]
    nodes: Mapping[str, SlurmNode]
    reservations: dict[str, Reservation]
    jobs: Mapping[str, SlurmJob]
    began: float = 0.0
    config: SlurmConfig = SlurmConfig()
    tests: tuple[SlurmJob, ...] = ()  # the jobs of tests of nodes, which `jobs` leaves out

    def site_reservations(self, within: float = 0.0) -> list[Reservation]:
        """Those that are not Rackward's, and are in force or will be within so many seconds."""
        now = time.time()
        return [
            found
            for found in self.reservations.values()
            if not found.pool and (found.active or now < found.starts_at <= now + within)
        ]

    def in_the_way_of(self, job: SlurmJob, lapse: float) -> list[Reservation]:
        """The site's reservations that a new run of the job, or a fence around it, would reach into."""
        reach = math.inf if job.time_limit is None else max(job.time_limit, lapse)
        return [found for found in self.site_reservations(reach) if found.name != job.reservation]
