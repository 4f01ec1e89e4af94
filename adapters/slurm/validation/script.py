"""The batch script of a test. Only it has the command, and Slurm shows a script to no other user."""

import os
import shlex

from rackward.adapters.base.validation import NodeTest

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The shell stays, so that a signal to the job ends the shell by a signal, and one that the command brings
# on itself is an exit status. Slurm ends a job with SIGTERM, and the trap saves the wait of KillWait.
_SCRIPT = """#!/bin/sh
trap 'kill -s KILL -- -$$' TERM
export {variables}
exec {command} &
wait $!
status=$?
printf '\\n%s\\n' {last_line}
exit $status
"""


def last_line(test: NodeTest) -> str:
    """The output has it only if the script ran to its end."""
    return f"rackward: the end of test {test.id}"


def script_of(test: NodeTest) -> str:
    # The job gets none of Rackward's variables, which may hold passwords. Its steps get all of the job's.
    path = os.pathsep.join(filter(os.path.isabs, [*os.get_exec_path(), *_PATH.split(":")]))
    variables = {"PATH": path, "SLURM_EXPORT_ENV": "ALL", **test.environment}
    return _SCRIPT.format(
        variables=shlex.join(f"{name}={value}" for name, value in variables.items()),
        command=shlex.join(test.command),
        last_line=shlex.quote(last_line(test)),
    )
