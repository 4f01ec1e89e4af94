"""Runs `rackward` with a broken fence, as `bugs.py BUG ARGUMENT...`, to show that the checker can fail."""

import sys


def successor_does_not_wait():
    from rackward.node.launch import supervisor

    supervisor.dead_after = lambda lease: 0.0


def watchdog_does_not_kill():
    from rackward.node.launch import supervisor

    assert supervisor._SCRIPT.count("sweep() {") == 1
    supervisor._SCRIPT = supervisor._SCRIPT.replace("sweep() {", "sweep() { return;")


BUGS = {bug.__name__: bug for bug in (successor_does_not_wait, watchdog_does_not_kill)}

if __name__ == "__main__":
    from rackward.cli.main import main

    BUGS[sys.argv.pop(1)]()
    main()
