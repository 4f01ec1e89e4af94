"""What `doctor` says of the site's test of nodes. It never runs the test."""

import secrets
from collections.abc import Iterator

from rackward.adapters.base.checkup import Check, enforces
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.shell_tester import ShellTester
from rackward.adapters.base.validation import NodeTest
from rackward.adapters.cloud.provider import CloudOptions
from rackward.analysis.text import full_stop, host_list, plain
from rackward.analysis.trust import why_test_is_broken
from rackward.files.hostlist import is_plain_host
from rackward.runtime.config.file import EMULATED, Config
from rackward.runtime.config.keys import lacking_command
from rackward.state.cluster import Cluster
from rackward.state.validation import tests_since_out

_NAME = "validation"
_PATIENCE = 20.0
# With a slash, dash's `command -v` takes any file, and a folder too.
_IS_PROGRAM = 'case $1 in */*) test -f "$1" && test -x "$1";; *) command -v "$1";; esac'


async def validation_checks(config: Config, cluster: Cluster | None) -> list[Check]:
    """That the test can be started is no news once the log shows that it does not work."""
    checks = await _config_checks(config, cluster)
    in_trouble = cluster is not None and any(stuck_test_checks(cluster))
    return [check for check in checks if not (in_trouble and check.result == "ok")]


async def _config_checks(config: Config, cluster: Cluster | None) -> list[Check]:
    table, logged = config.validation, cluster.ledger.settings if cluster else None
    settings = logged or config.settings
    if settings.validation is None:
        found = "the log's policy has no [validation], so no node is tested."
        return [Check(_NAME, "warning", found, "Run `rackward policy apply FILE`.")] if table else []
    if key := lacking_command(settings.validation, table):
        found = (
            f"the policy tests nodes, but the config has no [validation] {key}, so those tests cannot run."
        )
        return [Check(_NAME, "failed", found, "Add it and restart Rackward, or apply a policy without it.")]
    assert table is not None
    if not enforces(settings) and not enforces(config.settings):
        found = "no node is tested, since every pool only observes."
        return [Check(_NAME, "warning", found, 'Tests start with mode = "enforce".')]
    commands = {"command": table.command, "rack_command": table.rack_command}
    programs = {key: words[0] for key, words in commands.items() if words}
    if config.kind == EMULATED:
        return [await _program_check(ShellTester(), "localhost", programs)]
    if not isinstance(config.options, CloudOptions):
        return [Check(_NAME, "ok", f"{config.kind} runs the test on the nodes; it was not tried.")]
    nodes = cluster.nodes.values() if cluster else ()
    healthy = (node.name for node in nodes if node.rack and node.health == "healthy")
    if node := min(filter(is_plain_host, healthy), default=""):
        return [await _program_check(ShellTester(config.options.via_words), node, programs)]
    found = "the log has no healthy node on which to try `via`."
    return [Check(_NAME, "warning", found, "Run this again once Rackward has started.")]


async def _program_check(tester: ShellTester, node: str, programs: dict[str, str]) -> Check:
    """It looks for each program in the way that a test would reach it."""
    for key, program in programs.items():
        probe = NodeTest(
            id=secrets.token_hex(8),
            pool="",
            rack="",
            nodes=(node,),
            command=("sh", "-c", _IS_PROGRAM, "sh", program),
            timeout=_PATIENCE,
            start_timeout=_PATIENCE,
        )
        try:
            ran = await tester.run(probe)
        except RefusedError as error:
            found = plain(f"no test can run on {node}, since {str(error).rstrip('.')}.")
            return Check(_NAME, "failed", found, "Correct `via` under [backend]. It must need no password.")
        if ran.status != 0:
            found = f"the first word of the [validation] {key} is no program that can be run on {node}."
            return Check(
                _NAME, "failed", found, "Give its full path, and each argument as a word of its own."
            )
    return Check(_NAME, "ok", f"the test can be run on {node}; it was not tried.")


def stuck_test_checks(cluster: Cluster) -> Iterator[Check]:
    for pool in cluster.pools.values():
        if why := why_test_is_broken(pool):
            effect = "nodes return untested" if pool.testing.breaker else "racks return without it"
            what = "the test" if pool.testing.breaker else "the test of racks"
            found = plain(full_stop(f"{what} is taken to be broken in pool {pool.name}, so {effect}: {why}"))
            remedy = f"Mend the test, then run `rackward resume --pool {pool.name}`."
            yield Check(_NAME, "failed", found, remedy)
    proving = (cluster.nodes[name] for name in sorted(cluster.to_test))
    unproved = [node for node in proving if tests_since_out(node) and node.tests[-1].result == "inconclusive"]
    if unproved:
        names, why = host_list([node.name for node in unproved]), unproved[0].tests[-1].detail
        found = plain(full_stop(f"the last test of {names} proved nothing: {why}"))
        yield Check(_NAME, "warning", found, "Mend the test, then run `rackward node test` there.")
    for rack in cluster.racks.values():
        if rack.test and rack.test.stuck:
            found = plain(f"{rack.name} stays out of service: {rack.test.stuck.rstrip('.')}.")
            yield Check(_NAME, "warning", found, "See docs/operate/validation.md.")
