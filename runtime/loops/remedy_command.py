"""The operator's own command as a remedy: the config's `[remedy]` table."""

from collections.abc import Sequence

from rackward.adapters.base.commands import for_nodes, running
from rackward.adapters.base.protocol import RefusedError
from rackward.state.records import Node

_MAX_REASON_LENGTH = 4000


async def run_command(command: Sequence[str], node: Node) -> str:
    """No message quotes the command or its output, since either may hold a secret."""
    facts = {"NODE": node.name, "RACK": node.rack, "REASON": node.reason[:_MAX_REASON_LENGTH]}
    variables = {f"RACKWARD_{key}": text for key, text in facts.items()}
    async with running(for_nodes(command, node.name), "the [remedy] command", variables) as child:
        await child.exited.wait()
    if status := child.transport.get_returncode():
        raise RefusedError(f"exit status {status}" if status > 0 else f"killed by signal {-status}")
    return "exit status 0"
