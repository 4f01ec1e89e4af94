"""Machines that run real agents, whose kernel log is a file and whose nvidia-smi is a script."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager

from rackward.events import facts as f
from rackward.events.commit import decode
from rackward.runtime.config.folders import read_url
from rackward.runtime.log.follower import Log
from support import fork_server
from support.cli import Cli, wait_for
from support.nats import PATIENCE, open_stream, read_all

# The boot's id is the kernel's, so a test that reboots gives the real command another.
REBOOTED = """
from rackward.adapters.signals import local
from rackward.cli.main import main
local.boot = lambda: {!r}
main()
"""
GPU = """<gpu id="00000008:01:00.0"><uuid>GPU-1</uuid><gpu_recovery_action>None</gpu_recovery_action>
<fabric><state>Completed</state><status>Success</status>
<cliqueId>32766</cliqueId><clusterUuid>{}</clusterUuid></fabric></gpu>"""
UUIDS = [f"{digit * 8}-0000-0000-0000-000000000000" for digit in "ab"]


def xid(code):
    return f"[100.000000] NVRM: Xid (PCI:0008:01:00): {code}, pid=7, name=python, something happened\n"


class Machine:
    def __init__(self, cli, node):
        self.cli, self.node, self.folder = cli, node, cli.home / node
        self.folder.mkdir()

    def log(self, text):
        with (self.folder / "kern.log").open("a") as file:
            file.write(text)

    def smi(self, script):
        draft = self.folder / "draft"
        draft.write_text(f"#!/bin/sh\nPATH={os.defpath}\necho >>{self.folder}/readings\n{script}\n")
        draft.chmod(0o755)
        draft.replace(self.folder / "nvidia-smi")

    def healthy(self, uuid=UUIDS[0]):
        self.smi(
            f"echo '<nvidia_smi_log><attached_gpus>1</attached_gpus>{GPU.format(uuid)}</nvidia_smi_log>'"
        )

    def wait_for_readings(self, count):
        tally = self.folder / "readings"
        tally.touch()
        enough = tally.stat().st_size + count
        wait_for(lambda: tally.stat().st_size >= enough, "more readings")

    @contextmanager
    def agent(self, *more, reader="none", boot=None):
        flags = ["--node", self.node, "--kernel-log", "kern.log", "--state-dir", "state", "--interval", "0.1"]
        arguments = ["agent", *flags, "--reader", reader, *more]
        with (self.folder / "stderr").open("w") as stderr:
            setting = {"cwd": self.folder, "env": self.cli.env | {"PATH": str(self.folder)}, "stderr": stderr}
            if boot:
                process = subprocess.Popen(
                    [sys.executable, "-c", REBOOTED.format(boot), *arguments], **setting
                )
            else:
                process = fork_server.start(arguments, **setting)
        try:
            yield process
            process.terminate()
            assert process.wait(PATIENCE) in (0, -9)
        finally:
            process.kill()
            process.wait()
            print(self.stderr)
        assert "Traceback" not in self.stderr

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()


class Site(Cli):
    def _read(self, work):
        async def read():
            async with open_stream(read_url(self.data_dir), None, create=False) as stream:
                return await work(stream)

        return asyncio.run(read())

    @property
    def cluster(self):
        async def load(stream):
            log = Log(stream)
            await log.load()
            return log.cluster

        return self._read(load)

    @property
    def commits(self):
        return [decode(message, 0, 0).commit for message in self._read(read_all)]

    def events(self, kind, node=None):
        found = (event for commit in self.commits for event in commit.events if isinstance(event, kind))
        return [event for event in found if node is None or event.node == node]

    def signals(self, machine):
        return [event.signal for event in self.events(f.SignalRaised, machine.node)]

    def await_health(self, machine, health):
        wait_for(lambda: self.cluster.nodes[machine.node].health == health, f"{machine.node} {health}")

    def busy_machines(self):
        return [Machine(self, node) for node in self.busy_nodes()]

    def busy_nodes(self):
        self.run("submit", "train", "--nodes", 16)
        wait_for(lambda: any(job.run.was_whole for job in self.cluster.jobs.values()), "the job")
        (job,) = self.cluster.jobs.values()
        return job.nodes
