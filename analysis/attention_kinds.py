"""The kinds of things that need a person. Reading a config needs these names, and none of the analysis."""

from typing import Literal, get_args

# The gravest first.
Kind = Literal[
    "backend_silent",
    "breaker_tripped",
    "rack_incident",
    "job_lost",
    "job_hung",
    "job_degraded",
    "test_broken",
    "test_failed",
    "node_quarantined",
    "node_down",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
