"""Every parser that the project wrote, with what else must hold of its result."""

import asyncio
import math
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import msgspec

from fuzz import seeds
from fuzz.running import Target
from rackward.adapters.base import opt_in
from rackward.adapters.base.protocol import RefusedError
from rackward.adapters.base.validation import Ran
from rackward.adapters.cloud.gcp import instance as gcp
from rackward.adapters.cloud.tags import slug
from rackward.adapters.kubernetes import names
from rackward.adapters.kubernetes.act import fences
from rackward.adapters.kubernetes.api import kubeconfig, objects, pod_log
from rackward.adapters.kubernetes.observe import gang_members, pod_fit, records, terms
from rackward.adapters.kubernetes.observe.devices.objects import Device
from rackward.adapters.kubernetes.observe.devices.selectors import read_selector
from rackward.adapters.kubernetes.observe.workloads import kinds as workloads
from rackward.adapters.kubernetes.options import Options
from rackward.adapters.signals import boot_log, dcgm, imex, kernel, node_check, nvml, smi
from rackward.adapters.signals.burn_in.judge import judge
from rackward.adapters.signals.findings import signals_of
from rackward.adapters.signals.rules import load_rules
from rackward.adapters.signals.sources import http, prometheus
from rackward.adapters.slurm import marks
from rackward.adapters.slurm.api import commands
from rackward.adapters.slurm.api import config as slurm_config
from rackward.adapters.slurm.api import scontrol as slurm
from rackward.adapters.slurm.observe import comment
from rackward.analysis.saved_output import read_output
from rackward.cli import scenario
from rackward.cli.commands import launch, rack
from rackward.cli.commands import submit as jobs
from rackward.events import commit, subjects
from rackward.events.decisions import BaseDecision
from rackward.events.errors import BrokenLogError, InputError, UnreachableError
from rackward.events.facts import SignalRaised, ValidationFinished
from rackward.events.jobs import MAX_SECONDS, JobSpec
from rackward.events.message import Message
from rackward.events.settings import Settings
from rackward.events.times import format_duration, parse_duration
from rackward.files import dates, hostlist, numbers
from rackward.files.export import ExportReader, export_lines
from rackward.files.faults import read_faults
from rackward.files.job_output import output_lines
from rackward.files.jobs import read_jobs
from rackward.files.topology import read_topology
from rackward.files.topology_writer import Racks, topology_text
from rackward.node.agent import state_file
from rackward.node.agent.kernel_log import Follower
from rackward.node.launch.output import Relay
from rackward.operations.log.source import parse_moment
from rackward.progress.culprit import find_culprit
from rackward.progress.evidence import describe
from rackward.progress.formats import known_formats, own_format
from rackward.progress.rank_state import read_probe
from rackward.runtime.config import file
from rackward.runtime.config.display import settings_toml
from rackward.runtime.config.settings import apply_sets
from rackward.runtime.loops import heartbeats
from rackward.runtime.nats import credentials
from rackward.runtime.nats import options as nats_options
from rackward.runtime.telemetry import pages
from rackward.runtime.telemetry.lineage import _TRACEPARENT
from rackward.state import snapshot
from support import burn_in
from support import imex as imex_output
from support.recording import Recording, one_of_each

_RULES = load_rules()
_NOW = 1_773_446_400


def _file(data, name="input"):
    path = Path(name)
    path.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
    path.write_bytes(data)
    return path


@cache
def _runner():
    return asyncio.Runner(loop_factory=asyncio.new_event_loop)


def _awaited(coroutine):
    return _runner().run(coroutine)


def close():
    _runner().close()
    _runner.cache_clear()


def _check_storable(value, kind):
    """What goes into an event must come out of it again, or the log would skip that event."""
    assert msgspec.json.decode(msgspec.json.encode(value), type=kind) == value


def _probe(data):
    ranks = [read_probe(0, "n0", seeds.PROBE[0].encode()), read_probe(1, "n1", data)]
    assert describe(ranks, find_culprit(ranks, "training")).replace("\n", "").isprintable()
    return ranks[1].processes


def _duration(text):
    seconds = parse_duration(text)
    assert 0 <= seconds <= MAX_SECONDS
    assert parse_duration(format_duration(seconds)) == seconds
    return seconds


def _host_list(text):
    if hostlist.count(text) > 20_000:  # test_limits.py has the large ones
        return True
    hosts = hostlist.expand(text)
    assert len(hosts) == hostlist.count(text)
    assert hostlist.expand(hostlist.compress(hosts)) == hosts
    return hosts


def _jobs(data):
    jobs = read_jobs(_file(data))
    for submission in jobs.submissions:
        assert 0 <= submission.at <= MAX_SECONDS
        _check_storable(submission.spec, JobSpec)
    return jobs


def _faults(data):
    faults = read_faults(_file(data), ["n1", "n2"], _NOW)
    assert all(0 <= fault.start < (math.inf if fault.end is None else fault.end) for fault in faults)
    return faults


def _topology(data):
    _file(b"BlockName=r9 Nodes=k1\n", "more.conf")
    topology = read_topology(_file(data))
    assert len(set(topology.nodes)) == len(topology.nodes) > 0
    if all(
        hostlist.is_plain_host(node) and node.upper() not in ("ALL", "DEFAULT") for node in topology.nodes
    ):
        for form in ("conf", "yaml"):
            text = topology_text(Racks(topology.racks), form, False, [])
            assert list(read_topology(_file(text.encode())).racks.values()) == list(topology.racks.values())
    return topology


def _check_settings(settings):
    _check_storable(settings, Settings)
    assert file.read_config(_file(settings_toml(settings).encode())).settings == settings
    return settings


def _commit(subject):
    def parse(data):
        entry = commit.decode(Message(1, _NOW, subject, data), 0.0, 0.0)
        _file("\n".join(export_lines(entry)).encode())
        [exported] = ExportReader(Path("input"))
        assert (list(exported.commit.events), exported.raw) == (list(entry.commit.events), entry.raw)
        return not entry.problem

    return parse


def _commits(decisions):
    events = [event for event in one_of_each() if isinstance(event, BaseDecision) == decisions]
    return [commit.encode(commit.Commit(commit.FORMAT, "c", [event], "p", 3, 0.5, "me")) for event in events]


def _small_fleet():
    fleet = Recording("a")
    fleet.submit("llm", 8)
    fleet.fail("a01")
    fleet.submit("waits", 16)
    return fleet


def _export(entries):
    return "".join(f"{line}\n" for entry in entries for line in export_lines(entry))


def _nats_url(text):
    nats_options.redact(text)
    options = nats_options.NatsOptions(url=text)
    return credentials.server_addresses(options), credentials.connect_arguments(options)


def _http_url(text):
    http.check_url(text)
    return True


def _opted_in(found):
    if found is not None:
        _check_storable(JobSpec(name="j", nodes=1, **found.spec), JobSpec)
    return found is not None and not found.ignored


def _swaps(text):
    swaps = comment.read_swaps(text, 2)
    comment.with_swaps(text, 2, swaps)
    return swaps or None


def _job_mark(text):
    mark = marks.JobMark("a", 5, "held", 6, 1)
    assert marks.read_mark(marks.write_mark("", mark, text)) == mark  # whatever reason a user gave
    marks.write_mark(text, mark, "")
    return marks.read_mark(text) != marks.JobMark()


def _node_marks(text):
    assert marks.drained_by(marks.drain_reason("a", "failed", text)) == "a"
    assert marks.window_of(marks.window_name("a", text, 5)) == text
    marks.with_release(text, "a", False)
    return bool(marks.drained_as(text) or marks.released_pools(text) or marks.window_of(text))


def _from_slurm(read):
    def parse(text):
        async def run(*arguments):
            if "--Format" not in arguments:
                return text
            columns = [column.split(":") for column in arguments[arguments.index("--Format") + 1].split(",")]
            rows = [dict(line.partition("=")[::2] for line in row.split("\n")) for row in text.split("\n\n")]
            return "".join(row.get(name, "") + separator for row in rows for name, separator in columns)

        with patch.object(commands, "run", run), patch.object(slurm, "run", run):
            return _awaited(read()) or None

    return parse


async def _phase_behind():
    return await slurm.phase_behind(SimpleNamespace(name="7")) != "completing"


def _slug(text):
    made = slug(text)
    assert len(made) <= 63
    assert not made.strip("abcdefghijklmnopqrstuvwxyz0123456789_-")
    return made == text


def _fence_mark(text):
    metadata, spec = SimpleNamespace(annotations={names.FENCE: text}), SimpleNamespace(taints=())
    return fences.mark_on(SimpleNamespace(metadata=metadata, spec=spec)) != fences.Mark(until=1)


class _Listed(msgspec.Struct):
    kind: str
    workload: objects.Workload
    pods: list[objects.Pod]


def _workload(data):
    try:
        listed = msgspec.json.decode(data, type=_Listed)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    metas = [each.metadata for each in (listed.workload, *listed.pods)]
    texts = [text for meta in metas for text in (meta.name, meta.namespace, *meta.labels.values())]
    if any(len(text) > 63 or not text.isascii() for text in texts):
        return None  # the API server refuses it
    kinds = [kind for kind in workloads.KINDS if kind.name == listed.kind][:1]
    blueprints = [workloads.read_blueprint(kind, listed.workload) for kind in kinds]
    gangs = gang_members.PodSorter(Options()).sort(listed.pods, blueprints, 4).gangs
    for gang in gangs:
        _check_storable(terms.spec_of(gang)[0], JobSpec)
    return gangs or None


def _judged(reading):
    for signal in signals_of("n1", "agent", reading.findings):
        _check_storable(signal, SignalRaised)
    _check_storable(reading.counters, dict[str, int])
    assert len(reading.unknown) < 500
    return bool(reading.findings) and not reading.unknown


def _test_output(text):
    found = judge(Ran(0, text), nodes=1, peers=(480, 480))
    assert len(found.detail) <= 400 and found.detail.isprintable()
    _check_storable(ValidationFinished("t", found.result, found.detail, found.bandwidth), ValidationFinished)
    return found.result != "inconclusive" and bool(found.detail)


def _saved_signals(data):
    reading = node_check.check_files([_file(data)], _RULES, node_check.Expected(nics=2, bandwidth=900))
    for signal in signals_of("n1", "check", reading.findings):
        _check_storable(signal, SignalRaised)
    return bool(reading.findings) and not reading.unknown


_IBSTAT = "CA 'mlx5_0'\n\tNumber of ports: 1\n\tPort 1:\n\t\tState: Down\n\t\tLink layer: InfiniBand\n"
_IMEX = "Node #0 * 10.0.0.1 * - READY\nNode #1 - 10.0.0.2 - UNAVAILABLE\n0 C N\n1 I I\n"


def _prometheus(data):
    async def fetch(url):
        return data

    options = prometheus.Options(name="p", url="http://127.0.0.1:9090")
    found = _awaited(prometheus._query(fetch, options, list[prometheus._Series]))
    hosts = [prometheus._host(series, options.node_labels) for series in found]
    samples = [dcgm.Sample("DCGM_FI_DEV_XID_ERRORS", each.metric, prometheus._number(each)) for each in found]
    return _judged(dcgm.read_samples(samples, _RULES)) and hosts


def _followed(data, cursor):
    follower, lines = Follower(_file(data, "kern.log"), cursor, 0.0), []
    try:
        while more := follower.read():
            lines += more
    finally:
        follower.close()
    return lines or None


def _memory(data):
    _file(data, "state.json")
    with patch.object(state_file, "logger"):
        remembered = state_file.Store(Path(), "n1").state
    known = remembered != state_file.AgentState("n1")
    _followed(seeds.KMSG[0].encode(), remembered.cursor)
    return known


def _fed(data):
    reader = asyncio.StreamReader(loop=_runner().get_loop())
    reader.feed_data(data)
    reader.feed_eof()
    return reader


def _rank_output(data):
    written, heard = [], []

    async def write(part):
        written.append(part)

    _awaited(
        Relay(SimpleNamespace(write=write, open_line=None), "ab12", heard.append, str, len).run(_fed(data))
    )
    # A message takes its mark, the token, a space and the end of its line out of the output, and no more.
    missing = len(data) - len(b"".join(written)) - sum(len(message) + 7 for message in heard)
    assert 0 <= missing <= len(heard)
    for message in heard:
        verb, _, status = message.partition(" ")
        assert verb != "exit" or int(status) >= 0  # as the step reads it
    return len(heard) == 2


def _heartbeat(data):
    cluster = SimpleNamespace(nodes={"n1": None})
    log = SimpleNamespace(stream=SimpleNamespace(cluster="c"), cluster=cluster, now=lambda: _NOW)
    listener = heartbeats._Listener(log, 60.0)
    _awaited(listener._hear(SimpleNamespace(subject=subjects.heartbeat_subject("c", "n1"), data=data)))
    return bool(listener._heard)


_FLEET = _small_fleet()
_SLURM = {"takes": "text", "raises": (RefusedError, InputError)}

TARGETS = {
    "duration": Target(_duration, ["90", "1.5e3", "1h 30m", "250ms", "1-02:03:04.5", "2-12"], "argument"),
    "moment": Target(
        lambda text: parse_moment("--at", text, _NOW),
        ["12", "2026-12-25T10:00:00.5Z", "0001-01-02 00:00 +01:00", "2h ago"],
        "argument",
    ),
    "host-list": Target(_host_list, ["r[001-002]-n[01-04,07],login1", "n9, n10 n[8-11]"], "argument"),
    "label-flag": Target(lambda text: jobs._labels([text]), ["partition=train"], "argument"),
    "hosts-flag": Target(launch._hosts, ["n[1-3],m1"], "argument"),
    "via-flag": Target(launch._via, ["ssh -o 'A b' {host}"], "argument"),
    "variable-flag": Target(launch._variable, ["NCCL_DEBUG=a=b"], "argument"),
    "signal-flag": Target(launch._signal, ["USR1", "sigusr2"], "argument"),
    "window-flag": Target(
        lambda text: [rack._opening(text)(_NOW)], ["2h", "2026-03-15T10:00:00Z"], "argument"
    ),
    "physics-set": Target(
        lambda text: scenario._physics([text]), ["spares=1", "restart_time=5m"], "argument"
    ),
    "date": Target(
        dates.parse_timestamp,
        ["2026-03-14T09:30:00", "Sat, 14th of March 2026 at 9:30:00.5 p.m. GMT+01:00", "3/4/26 0:00"],
        "text",
    ),
    "number": Target(lambda text: numbers.readings(text) or None, ["1,234.5", "-1 234,5e3", "12"], "text"),
    "progress-flag": Target(own_format, [r"(?i)^it(er)? (?P<step>\d{1,9})/\d+"], "argument"),
    "job-output": Target(
        lambda data: read_output(output_lines(_file(data)), known_formats()),
        [
            b"2026-01-01 00:00:00,5 completed step: 1\nSaved a checkpoint at step 1\nE0101 00:40:00.1 x\n",
            b"\rEpoch 1:  5%|# | 1/\n 0: 20 [00:01<00:19]\r 10%|# | 2/20 [1:00:02<",
            b"2026-01-01 00:00:00 completed step: 1\nThu Jan 1 02:00:00 UTC 2026",
        ],
        refuses=False,
    ),
    "jobs": Target(_jobs, seeds.JOBS),
    "sacct": Target(_jobs, seeds.SACCT),
    "faults": Target(_faults, seeds.FAULTS),
    "topology-conf": Target(_topology, seeds.TOPOLOGY_CONF),
    "topology-yaml": Target(_topology, seeds.TOPOLOGY_YAML),
    "config": Target(lambda data: _check_settings(file.read_config(_file(data)).settings), seeds.CONFIG),
    "set": Target(
        lambda text: _check_settings(apply_sets(Settings(), text.split("\n"))),
        ["spares=1", "hold_after='5m'", "breaker=0.5\ndefrag=off", "rack_size = 9"],
        "argument",
    ),
    "fact": Target(_commit(subjects.fact_subject("c", "cli")), _commits(False), raises=(BrokenLogError,)),
    "decision": Target(_commit(subjects.decision_subject("c")), _commits(True), raises=(BrokenLogError,)),
    "export": Target(
        lambda data: list(ExportReader(_file(data))), [_export(_FLEET.entries[:1]), _export(_FLEET.entries)]
    ),
    "snapshot": Target(
        snapshot.restore, [snapshot.dump(_FLEET.cluster)], raises=(msgspec.DecodeError, LookupError)
    ),
    "cluster-name": Target(subjects.check_cluster, ["lab-2_a"], "argument"),
    "nats-url": Target(
        _nats_url, ["nats://u:p%40,w@127.0.0.1:4222,tls://[::1]:4223", "t@localhost"], "argument"
    ),
    "nats-creds": Target(
        lambda data: credentials.connect_arguments(nats_options.NatsOptions(creds=str(_file(data)))),
        seeds.CREDS,
    ),
    "nats-version": Target(nats_options.is_supported, ["v2.11.0-RC.1", "2.10.27"], "text", ()),
    "heartbeat": Target(_heartbeat, ['{"node": "n1", "clean_age": 1.5, "signals": ["a:b"]}'], raises=()),
    "traceparent": Target(_TRACEPARENT.fullmatch, [f"00-{'1a' * 16}-{'b2' * 8}-01"], "text", ()),
    "listen-address": Target(pages.parse_address, ["127.0.0.1:8080", "[::1]:80", ":9"], "argument"),
    "http-url": Target(_http_url, ["https://127.0.0.1:9090/a", "http://[::1]"], "text", (ValueError,)),
    "opt-in-words": Target(
        lambda text: _opted_in(opt_in.read_words(text.split("\n"))),
        ["slice=16\nrestart_safe=true", "class=moe\ncheckpoint=2m\nsignal=SIGUSR1\nstandby=1\nspread=no"],
        "text",
        (),
    ),
    "slurm-comment": Target(
        lambda text: _opted_in(comment.read_comment(text)),
        ["mine; rackward:slice=16, restart-safe,checkpoint=90", "rackward"],
        "text",
        (),
    ),
    "slurm-swaps": Target(_swaps, ["rackward rackward-swaps=2:n1>n5,n6>"], "text", ()),
    "slurm-ranks": Target(
        lambda text: comment.read_ranks(text, 2), ["rackward rackward-ranks=2:3:2/4/8:n1~n3,n9"], "text", ()
    ),
    "slurm-size-mark": Target(
        marks.read_size, ["site rackward-size[asked=8-8 tasks=16 cpus=32 given=8,4]"], "text", ()
    ),
    "slurm-job-mark": Target(_job_mark, ["site rackward[pool=a gen=3 held=4@1] (it waits)"], "text", ()),
    "slurm-node-marks": Target(
        _node_marks,
        ["rackward[a] failed: Xid 79", "note rackward-released[a]", "rackward_a.window-r%2E1-1773446400"],
        "text",
        (),
    ),
    "squeue": Target(_from_slurm(lambda: slurm.read_jobs((26, 5))), seeds.SQUEUE, **_SLURM),
    "sinfo": Target(_from_slurm(slurm.read_nodes), seeds.SINFO, **_SLURM, refuses=False),
    "slurm-version": Target(_from_slurm(commands.version), ["slurm 24.11.5\n"], **_SLURM),
    "scontrol-topology": Target(_from_slurm(slurm.read_racks), seeds.SCONTROL_TOPOLOGY, **_SLURM),
    "scontrol-reservations": Target(
        _from_slurm(slurm.read_reservations), seeds.SCONTROL_RESERVATIONS, **_SLURM
    ),
    "scontrol-job": Target(_from_slurm(_phase_behind), ['{"jobs": [{"job_state": ["FAILED"]}]}'], **_SLURM),
    "scontrol-config": Target(
        lambda text: slurm_config.parse_config(text) or None, ["MinJobAge      = 300 sec\n"], "text", ()
    ),
    "kubeconfig": Target(lambda data: kubeconfig.find_login(str(_file(data))), seeds.KUBECONFIG),
    "kube-quantity": Target(
        lambda text: pod_fit.thousandths(text) or None, ["1.5Gi", "500m", "2e3"], "text", ()
    ),
    "kube-device-selector": Target(
        lambda text: read_selector(text).test("a", Device(attributes={"b": {"int": 1}})) or None,
        ["device.driver == 'a' && (device.attributes['a'].b in [1, 2] || device.driver.contains('c'))"],
        "text",
        (),
    ),
    "kube-fence": Target(
        _fence_mark, ['{"pool": "a", "rack": "r1", "until": 9, "closes_at": 1.5}'], "text", ()
    ),
    "kube-record": Target(
        lambda text: records.read_record(SimpleNamespace(data={"record": text})),
        ['{"job": "a#1", "generation": 2, "nodes": ["n1", null]}'],
        "text",
        (),
    ),
    "kube-log": Target(
        lambda data: pod_log.LogCursor().take(data) or None,
        ["2026-03-14T09:30:00.000000001Z step 1\n"],
        raises=(),
    ),
    "kube-workload": Target(_workload, seeds.WORKLOADS, raises=()),
    "cloud-tag": Target(_slug, ["llm-70b_2"], "text", ()),
    "gcp-time": Target(gcp._moment, ["2026-03-14T09:30:00.000-07:00"], "text", ()),
    "rule-table": Target(lambda data: load_rules(_file(data)), seeds.RULE_TABLE),
    "nvidia-smi": Target(lambda data: _judged(smi.read_smi(data, _RULES)), seeds.SMI, raises=()),
    "imex": Target(
        lambda text: _judged(imex.read_imex(imex.split_imex(text)[0], _RULES)),
        [imex_output.table(down=[1], size=3), imex_output.document(down=[0, 1], size=2)],
        "text",
        (),
    ),
    "nvml-child": Target(lambda data: _judged(nvml.read_printed(data, _RULES)), seeds.NVML, raises=()),
    "dcgm": Target(lambda data: _judged(dcgm.read_dcgm(data, _RULES)), seeds.DCGM, raises=()),
    "prometheus": Target(_prometheus, seeds.PROMETHEUS, raises=(UnreachableError,)),
    "kernel-log": Target(lambda text: _judged(kernel.read_log(text, _RULES)), seeds.KERNEL_LOG, "text", ()),
    "dcgmi-diag": Target(
        _test_output,
        [diag(memory=[("Fail", burn_in.REMAP)]) for diag in (burn_in.diag_json, burn_in.diag_table)],
        "text",
        (),
    ),
    "nccl-tests": Target(_test_output, [burn_in.nccl(), burn_in.nccl_json()], "text", ()),
    "nvbandwidth": Target(_test_output, [burn_in.nvbandwidth(), burn_in.nvbandwidth_json()], "text", ()),
    "saved-signals": Target(_saved_signals, [_IBSTAT, _IMEX + _IBSTAT + burn_in.nccl()], raises=()),
    "kmsg": Target(
        lambda data: _judged(boot_log.read_boot_log(_RULES, 1.0, _file(data))), seeds.KMSG, raises=()
    ),
    "followed-log": Target(
        lambda data: _followed(data, state_file.Cursor()), seeds.KMSG, raises=(), refuses=False
    ),
    "probe": Target(_probe, seeds.PROBE, raises=(), refuses=False),
    "agent-memory": Target(_memory, seeds.MEMORY),
    "rank-output": Target(
        _rank_output,
        [
            "step 1\n\x1eab12 alive 7.25\n50%\r\x1eab12 exit 3\r\nend",
            "\x1eab12 told step 7\nloss\x1eab12 found 1 QQ==\n",
        ],
        raises=(),
    ),
}
