"""Valid inputs, written for these tests, with as many of each format's forms as fit a few lines."""

import json

JOBS = [
    "name,submit,nodes,duration,slice,priority,restart_safe,checkpoint_interval,class,pool,qos\n"
    'llm,0,128,2d,16,5,true,1h,moe,a,high\n"eval, 2",15m,2,3600,,,no,,,,\n',
    "Jobs of March\n\nName;Submit;Nodes;Duration (h)\na;14/03/2026 1:30 PM +01;2;1.234,5\n"
    "b;2 Apr 26 0:00Z;1;1\nTotal;;3;\n",
    "name\tsubmit\tnodes\tduration\r\na\t1773446400\t1,024\t1-02:03:04\r\n",
    "name,submit,nodes,roles,duration\nserve,0,,prefill:8:4 decode:16,1h\nrl,5,3,a:1;b:2:2,60\n",
]
SACCT = [
    "JobID|JobName|Submit|Start|End|Elapsed|NNodes|State|Comment\n"
    "1_2|a|b|2026-03-14T00:00:00|2026-03-14T00:01:00|2026-03-15T00:01:00|1-00:00:00|1K|REQUEUED|c\n"
    "1_2|a|2026-03-15T00:01:00|2026-03-15T00:02:00|Unknown|05:00|2|RUNNING|\n"
    "1_2.batch|batch|2026-03-14T00:00:00|None|None|00:00:00|1|CANCELLED by 7|\n",
    "JobID|Submit|Start|End|AllocTRES\n7+0|1773446400|1773446460|1773446520|cpu=8,node=2\n",
    "JobID              Submit    Elapsed NNodes\n----- ------------------- ---------- ------\n"
    "9     2026-03-14T00:00:00   01:00:00      4\n",
]
FAULTS = [
    'node,start,end\nn[1,2],0,5m\n"n1",2026-03-14T00:10:00,\nN2,1h,never\n',
    "NodeName|TimeStart|TimeEnd|State|Reason\nn1|2026-03-14T01:00:00|Unknown|DOWN*|a|b\n"
    "|2026-03-14T01:00:00|Unknown||Cluster Registered TRES\n",
    "NodeName  TimeStart TimeEnd\n-------- ---------- -------\nn1       1773446400 Unknown\n",
]
TOPOLOGY_CONF = [
    '# racks\nBlockName=r1 Nodes=n[01-18]\nblockname=r2 \\\n  Nodes="m1,m2"\nBlockSizes=18,36\n',
    "SwitchName=a1 Nodes=n[1-2] LinkSpeed=9\nSwitchName=a2 Nodes=n3\nSwitchName=top Switches=a[1-2]\n",
    "Include more.conf\nBlockName=r1 Nodes=n1\n",
]
TOPOLOGY_YAML = [
    "---\n- topology: t\n  cluster_default: true\n  block:\n    block_sizes: [2]\n    blocks:\n"
    "    - {block: &a b, nodes: [n1, *a]}\n    - block: '010'\n      nodes: m[1-2]\n",
    "- topology: u\n  tree:\n    switches:\n    - switch: top\n      children: s1\n"
    '    - switch: s1\n      nodes: "n[1-4]"\n- topology: f\n  flat: true\n',
]
CONFIG = [
    'cluster = "lab"\nmode = "enforce"\n[nats]\nurl = "nats://127.0.0.1:4222"\nreplicas = 3\n'
    '[backend]\nracks = 4\n[policy]\nspares = 1\nhold_after = "10m"\nbreaker = 0.5\ndefrag = true\n',
    '[pools.a]\nracks = ["r[001-002]", "r9"]\nrack_size = 8\npolicy.debounce = 00:01:30\n'
    '[[classes]]\nname = "big"\nslice = 16\nfrom_nodes = 64\n'
    '[[rules]]\naccount = [7, "b"]\nlabels = { "a.b/c" = "d" }\npriority = -3\n',
    '[backend]\nkind = "slurm"\n[[sources]]\nkind = "dcgm"\nnodes = "n[1-4]"\ninterval = 5\n'
    'url = "http://{node}:9400/metrics"\n[remedy]\ncommand = ["/bin/true", "{node}"]\n',
    '[backend]\nkind = "kubernetes"\n[[sources]]\nkind = "prometheus"\nname = "p"\n'
    'url = "http://127.0.0.1:9090"\nlabels = { site = "a" }\nrename = { a = "b" }\nmax_age = "2m"\n',
    '[backend]\nkind = "gcp"\nproject = "p-1"\nzone = "z-1"\nlabels.a = "b"\n[remedy]\nprovider = "report"\n',
]
RULE_TABLE = [
    '[xid-79]\nseverity = "watch"\n[sxid-12345]\nseverity = "fatal"\nwhat = "a port"\naction = "Call."\n',
    'gpu-lost = { severity = "none" }\n',
]
CREDS = [
    "-----BEGIN NATS USER JWT-----\na.b.c\n------END NATS USER JWT------\n\n"
    f"-----BEGIN USER NKEY SEED-----\nSU{'A' * 56}\n------END USER NKEY SEED------\n"
]
KUBECONFIG = [
    "current-context: c\nclusters:\n- name: k\n  cluster:\n    server: https://127.0.0.1:6443\n"
    "    certificate-authority: ca.pem\n    extensions:\n    - {name: e, extension: {at: 1}}\n"
    "contexts:\n- name: c\n  context: {cluster: k, user: u}\nusers:\n- name: u\n  user:\n    exec:\n"
    "      apiVersion: client.authentication.k8s.io/v1\n      command: ./login\n      args: null\n",
    json.dumps(
        {
            "current-context": "c",
            "clusters": [{"name": "k", "cluster": {"server": "127.0.0.1:8080"}}],
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "users": [{"name": "u", "user": {"token": "t", "as-groups": ["g"]}}],
        }
    ),
]

# A record of `squeue` or `sinfo` is a paragraph here, with a line for each field that is not empty.
SQUEUE = [
    "JobArrayID=7_[2%4]\nJobID=8\nState=PENDING\nNumNodes=2-4\nNumCPUs=1.5K\nRestartCnt=1\n"
    "ExcNodes=n[3-4]\nTimeLimit=1-02:03:04\ntres-per-node=gres/gpu:b200:4\nComment=rackward:slice=2\n\n"
    "JobArrayID=9\nJobID=9\nState=RUNNING\nNodeList=n[1-2]\nTimeLimit=30:00\nSegmentSize=2\nHetJobID=0\n"
    "admin_comment=rackward[pool=a gen=3 sent=4@1] (placed)\n"
]
SINFO = [
    "NodeList=n1\nPartition=gpu*\nStateComplete=idle+drain\nCPUs=144\nGres=gpu:b200:4(S:0-1)\nFeatures=a,b\n"
    "Reason=none\n\nNodeList=n2\nPartition=gpu\nStateComplete=allocated\nCPUs=8\nGres=gpu:2,nic:1\n"
    "GresUsed=gpu:(null):1(IDX:0)\nCPUsState=2/6/0/8\n"
]
SCONTROL_TOPOLOGY = [
    "BlockName=r1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\nBlockName=r2 BlockIndex=1 Nodes=n[2-4]\n",
    "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n[1-2]\nSwitchName=top Level=1 Nodes=n[1-2] Switches=s1\n",
]
SCONTROL_RESERVATIONS = ["ReservationName=rackward_a.spares Nodes=n[1-2] Users=root,b State=ACTIVE\n"]

SMI = [
    '<?xml version="1.0" ?>\n<nvidia_smi_log>\n<gpu id="00000008:06:00.0">\n<uuid>GPU-1</uuid>\n'
    "<gpu_recovery_action>None</gpu_recovery_action>\n<ecc_errors><volatile>\n"
    "<dram_uncorrectable>2</dram_uncorrectable>\n</volatile></ecc_errors>\n"
    "<fabric><state>Completed</state><status>Success</status><cliqueId>7</cliqueId>\n"
    "<clusterUuid>0a000000-0000-0000-0000-000000000001</clusterUuid></fabric>\n"
    "<processes>\n<process_name>a<b</process_name>\n</processes>\n</gpu>\n</nvidia_smi_log>\n",
    "Unable to determine the device handle for GPU0: 0000:08:00.0: Unknown Error\n",
]
KERNEL_LOG = [
    "[ 12.5] NVRM: Xid (PCI:0008:06:00): 79, pid=1, name=python, GPU has fallen off the bus.\n",
    "Mar 14 09:30:00 n1 kernel: NVRM: Xid (PCI:0008:06:00): 154, recovery action changed to 0x2 (Reboot)\n",
    "2026-03-14T09:30:00+01:00 n1 kernel: nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link\n",
    "<4>1 2026-03-14T09:30:00Z n1 kernel - - - NVRM: GPU 0000:08:00.0: GPU has fallen off the bus.\n",
    '{"_TRANSPORT": "kernel", "MESSAGE": "NVRM: Xid (PCI:0008:06:00): 149, name=a, Nonfatal link 4"}\n',
    "kern  :warn  : [Sat Mar 14 09:30:00 2026] NVRM: Xid (PCI:0008:06:00): 48, pid=2, an ECC error\n",
]
KMSG = ["6,1,0,-;[ 0.0] Linux version 6\n4,812,5000000,-;NVRM: Xid (PCI:0008:06:00): 79, pid=1, gone\n"]
DCGM = [
    "# TYPE DCGM_FI_DEV_XID_ERRORS gauge\n"
    'DCGM_FI_DEV_XID_ERRORS{gpu="0",UUID="GPU-1",pci_bus_id="00000008:06:00.0",Hostname="n1"} 79\n'
    'DCGM_FI_DEV_ROW_REMAP_FAILURE{gpu="1", pod="a\\"b\\n",} 0 1773446400\n'
    'DCGM_FI_DEV_FABRIC_HEALTH_MASK{gpu="1"} 1.6e+01\n'
]
NVML = [json.dumps([{"name": "0008:06:00", "recovery": 1, "links": 18, "links_up": 17, "fabric_mask": 16}])]
PROMETHEUS = [
    json.dumps(
        {
            "status": "success",
            "data": {"result": [{"metric": {"Hostname": "n1:9400", "gpu": "0"}, "value": [1.5, "79"]}]},
        }
    )
]
MEMORY = [
    json.dumps(
        {
            "node": "n1",
            "cursor": {"new_boot": False, "record": 7, "inode": 0, "offset": 12, "tail": "ab"},
            "counters": {"gpus": 4},
            "raised": {"agent:x": "flaky"},
            "parcel": {"id": "p", "facts": []},
        }
    )
]


def _pod(name="", labels=None, annotations=None, owner=None):
    metadata = {"name": name, "namespace": "ml", "labels": labels or {}, "annotations": annotations or {}}
    if owner:
        version = {"Job": "batch/v1", "MPIJob": "kubeflow.org/v2beta1"}.get(owner, "v1")
        reference = {"apiVersion": version, "kind": owner, "name": "w", "uid": "u", "controller": True}
        metadata["ownerReferences"] = [reference]
    spec = {
        "schedulingGates": [{"name": "rackward.dev/placement"}],
        "containers": [{"resources": {"limits": {"nvidia.com/gpu": "4"}}}],
        "terminationGracePeriodSeconds": 60,
    }
    return {"metadata": metadata, "spec": spec}


def _workload(kind, spec, pod):
    metadata = {"name": "w", "namespace": "ml", "uid": "u", "annotations": {"rackward.dev/slice": "2"}}
    return json.dumps({"kind": kind, "workload": {"metadata": metadata, "spec": spec}, "pods": [pod]})


_INDEXED = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": _pod()}
_LWS = "leaderworkerset.sigs.k8s.io/"
WORKLOADS = [
    _workload(
        "Job",
        _INDEXED | {"activeDeadlineSeconds": 600},
        _pod("w-1", annotations={"batch.kubernetes.io/job-completion-index": "1"}, owner="Job"),
    ),
    _workload(
        "JobSet",
        {"replicatedJobs": [{"name": "a", "replicas": 2, "template": {"spec": _INDEXED}}]},
        _pod("p", {"rackward.dev/gang": "g"}, {"rackward.dev/nodes": "2", "rackward.dev/rank": "1"}),
    ),
    _workload(
        "LeaderWorkerSet",
        {"replicas": 2, "leaderWorkerTemplate": {"size": 2, "workerTemplate": _pod()}},
        _pod("w-0-1", {f"{_LWS}name": "w", f"{_LWS}group-index": "0", f"{_LWS}worker-index": "1"}),
    ),
    _workload(
        "MPIJob",
        {"mpiReplicaSpecs": {"Worker": {"replicas": 2, "template": _pod()}}, "runPolicy": {"suspend": False}},
        _pod("w-worker-1", {"training.kubeflow.org/job-role": "worker"}, owner="MPIJob"),
    ),
]

_SAMPLE = "process 0 7 (python) D 1 7 7 0 -1 0 0 0 0 0 70 7 0\nsleeps 7 8 uvm_spin_loop\n"
PROBE = [
    f"trainer 7\n{_SAMPLE}stacks 7\n|Stack (most recent call first):\n"
    '|  File "torch/distributed/distributed_c10d.py", line 3 in barrier\n'
    '|recorder {"enqueued": {"0": 2}, "entries": [{"process_group": ["0", ""], "collective_seq_id": 2, '
    '"profiling_name": "gloo:barrier", "retired": false}]}\n|computing 0\nend\n',
    f'{_SAMPLE * 2}stacks 7\n|Thread 7 (idle): "MainThread"\n|    main (train.py:3)\nend\n',
]
