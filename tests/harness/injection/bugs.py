"""Deliberate bugs, each of which the checker must catch."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from msgspec.structs import replace

from injection.hostile_log import Store
from rackward.placement import stop_limits
from rackward.state import fences, sharing, views
from rackward.state.fold import facts

_append, _report, _fence, _lasting_bar = (
    Store.append_decision,
    facts._report,
    fences.next_fence,
    stop_limits.lasting_bar,
)


def _always_current(cluster, fact, ref):
    job = cluster.jobs.get(fact.job)
    if job is not None and job.observed.is_older_than(fact.revision, fact.generation):
        _report(cluster, replace(fact, generation=job.intent.generation), ref)


def _never_empty(cluster, rack, applied, sent):
    fence = _fence(cluster, rack, applied, sent)
    return applied if fence is not None and fence.empty else fence


def _any_job(job, pool):
    return _lasting_bar(replace(job, spec=replace(job.spec, restart_safe=True)), pool)


def _any_crash(cluster, job):
    return views.may_come_back(job)


def _first_tenant(cluster, node):
    return sharing.tenants(cluster, node)[:1]


BUGS = {
    "no-compare-and-append": {
        "injection.hostile_log.Store.append_decision": lambda s, data, _: _append(s, data, s.last_decision),
        # The chain of ids would stop the fold. It is the checker that must notice.
        "rackward.state.fold.entries._check_order": lambda cluster, entry: None,
    },
    "stale-generation-accepted": {"rackward.state.fold.facts._report": _always_current},
    "late-report-accepted": {
        "rackward.state.records.Observed.is_older_than": lambda seen, revision, generation: (
            revision != seen.revision or generation > seen.generation
        )
    },
    "free-by-intent-alone": {"rackward.state.records.Node.tenant": property(lambda node: node.job)},
    "gpus-of-one-tenant-counted": {"rackward.state.index.upkeep.tenants": _first_tenant},
    "consent-ignored": {"rackward.placement.stop_limits.lasting_bar": _any_job},
    "every-crash-restarted": {"rackward.controllers.hotswap.controller.crashed_with_fault": _any_crash},
    "every-stall-a-hang": {"rackward.state.hangs.hang_reason": lambda *_, **__: "learned"},
    "returned-untested": {"rackward.state.fold.fleet.void_proof": lambda cluster, node: None},
    "fence-never-lifted": {"rackward.adapters.base.driver.next_fence": _never_empty},
}


@contextmanager
def planted(bug):
    with ExitStack() as stack:
        for target, replacement in BUGS.get(bug, {}).items():
            stack.enter_context(patch(target, replacement))
        yield
