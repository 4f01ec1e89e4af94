"""Fixtures and settings for every test."""

from hypothesis import HealthCheck, settings

from support.nats import cluster_name, nats_binary, nats_url, start_server, stream

__all__ = ["cluster_name", "nats_binary", "nats_url", "start_server", "stream"]

# The same examples on every run and machine, and no verdict that depends on the machine's speed.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")
