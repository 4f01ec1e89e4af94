"""The example files of deploy/slurm load, and the job script runs in a real Slurm."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rackward.adapters.base.standalone import Standalone
from rackward.adapters.base.validation import NodeTest
from rackward.adapters.slurm.backend import Options, Slurm
from rackward.files.topology import read_topology
from rackward.runtime.config.file import read_config
from rackward.state.cluster import Cluster
from support.slurm import EAGER, slurm_lab

FOLDER = Path(__file__).parents[2] / "deploy/slurm"

# The lab has no pyxis and no Megatron: srun drops the container's flags, and the trainer only reports.
SRUN = """#!/bin/bash
for word; do [[ $word == --container-* ]] || kept+=("$word"); done
exec /usr/bin/srun "${kept[@]}"
"""
TRAINER = """#!/bin/bash
trap 'echo "saved $RANK"; kill $!; exit 0' TERM
echo "training $RANK of $WORLD_SIZE at $MASTER_ADDR with ${*: -1}"
sleep 86400 &
wait
"""


def test_the_example_config_only_observes_and_agrees_with_the_filter():
    config = read_config(FOLDER / "rackward.toml")
    assert (config.kind, config.settings.mode, config.notes) == ("slurm", "observe", [])
    for key in ("rack_size", "max_slice"):
        assert f"{key} = {getattr(config.settings.policy, key)}," in (FOLDER / "job_submit.lua").read_text()


@pytest.mark.full
async def test_the_example_of_validation_starts_a_rank_for_each_gpu_of_the_group(monkeypatch):
    config = read_config(FOLDER / "validation.toml")
    assert config.settings.validation.tests_racks and config.options.test_output and not config.notes
    with slurm_lab(racks=1, conf=EAGER, rack_size=2) as lab:
        # The lab has no PMIx and no NCCL.
        stand_ins = {"srun": SRUN.replace("--container-", "--mpi="), "all_reduce_perf": "#!/bin/sh\nhostname"}
        (folder := lab.work / "tools").mkdir(mode=0o700)
        for name, text in stand_ins.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        script = shutil.copy(FOLDER / "all-reduce-rack.sh", folder)
        monkeypatch.setenv("PATH", f"{folder}:{lab.path()}")
        nodes, limits = tuple(lab.racks["r01"]), {"timeout": 60, "start_timeout": 60}
        test = NodeTest(id="1", pool="default", rack="r01", nodes=nodes, command=(script,), **limits)
        ran = await Slurm(Options(poll=0.1, test_output=str(folder)), Standalone(Cluster())).tester.run(test)
    assert (ran.status, sorted(ran.output.split())) == (0, sorted(nodes * 4))


def test_the_flat_topology_adds_no_rack():
    racks = read_topology(FOLDER / "topology.yaml").racks
    assert {rack: len(nodes) for rack, nodes in racks.items()} == {"r01": 18, "r02": 18, "r03": 18}


def test_the_administrators_partition_takes_nodes_that_the_blocks_refuse():
    def prepare(lab):
        if int(lab.version.split(".")[0]) < 25:
            pytest.skip("topology.yaml came with Slurm 25.05")
        shutil.copy(FOLDER / "topology.yaml", lab.root / "etc/slurm")

    lines = re.findall(r"PartitionName=admin.*", (FOLDER / "topology.yaml").read_text())
    with slurm_lab(conf="\n".join(lines), prepare=prepare) as lab:
        scattered = ("-N3", "-w", "r01n01,r02n01,r03n01")
        assert lab.attempt("sbatch", "--test-only", *scattered, "--wrap=true").returncode
        job = lab.sbatch("-p", "admin", *scattered)
        lab.wait(lambda: "JobState=RUNNING" in lab.show_job(job), "the job to run")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units(tmp_path):
    for unit in FOLDER.glob("*.service"):
        # It wants each program to be installed.
        (tmp_path / unit.name).write_text(
            re.sub(r"(?m)^ExecStart=/\S+", "ExecStart=/bin/true", unit.read_text())
        )
    units = sorted(tmp_path.iterdir())
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, timeout=60)
    assert len(units) == 3 and done.returncode == 0 and "rackward" not in done.stdout + done.stderr, done


def test_the_job_script_saves_on_its_signal_and_comes_back_by_itself_while_its_dependents_wait():
    with slurm_lab(racks=1, conf=EAGER, rack_size=4) as lab:
        for name, text in (("srun", SRUN), ("python", TRAINER)):
            (lab.work / name).write_text(text)
            (lab.work / name).chmod(0o755)
        shutil.copy(FOLDER / "megatron.sbatch", lab.work)
        variables = (f"PATH={lab.work}:/usr/bin", "IMAGE=image", f"RUN={lab.work}")
        smaller = ("-N2", "--segment=2", "-o", "out", "megatron.sbatch", "--mock-data")
        job = lab.run("env", *variables, "sbatch", "--parsable", *smaller).strip()

        def said(text):
            return (lab.work / "out").exists() and (lab.work / "out").read_text().count(text)

        lab.wait(lambda: said("of 8 at r01n01 with --mock-data") == 8, "every rank to train")
        later = [lab.sbatch(f"--dependency={kind}:{job}") for kind in ("afterok", "afterany", "afternotok")]
        lab.run("scancel", "--signal=USR1", "--full", job)
        lab.wait(lambda: lab.job(job).state == "PENDING", "the requeue")
        assert all(said(f"saved {rank}") for rank in range(8))
        # slurmd refuses to launch a job again within about a second of its end.
        lab.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        lab.wait(lambda: said("training") == 16 and said("run 2 of job"), "the second run")
        assert {lab.job(other).reason for other in later} == {"Dependency"}
