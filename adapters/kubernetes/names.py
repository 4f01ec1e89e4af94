"""The labels, annotations, gate and taints by which pods opt in, and Rackward marks what is its own."""

PREFIX = "rackward.dev/"

# Written by users.
MANAGED = f"{PREFIX}managed"
GATE = f"{PREFIX}placement"
GANG = f"{PREFIX}gang"
NODES = f"{PREFIX}nodes"
RANK = f"{PREFIX}rank"  # also by Rackward, beside INDEX
MIN_NODES = f"{PREFIX}min-nodes"
POOL = f"{PREFIX}pool"
EXCLUSIVE = f"{PREFIX}exclusive"
PREEMPTIBLE = f"{PREFIX}preemptible"

# Written by Rackward: on pods, on nodes, on a restarted Job, and on its own ConfigMaps.
INJECTED = f"{PREFIX}gate"  # by the chart's admission policy
PINNED = f"{PREFIX}job"  # the gang's name within its namespace
INDEX = f"{PREFIX}index"  # within its role, on a pod that has none of its own
SIZE = f"{PREFIX}size"  # how many ranks a gang with MIN_NODES had when the pod started
OWN_HOSTNAME = f"{PREFIX}own-hostname"  # the pod had a selector for its node already
BLOCKED = f"{PREFIX}blocked"  # the type of a pod's condition
RETIRED = f"{PREFIX}retired"
TEST = f"{PREFIX}test"  # it counts only in Rackward's own namespace
TESTED_NODE = f"{PREFIX}tested-node"
FENCE = f"{PREFIX}fence"
SPARE = f"{PREFIX}spare"
HELD = f"{PREFIX}held"
BARRED = f"{PREFIX}barred"
TAINTS = (SPARE, HELD, BARRED)
CONTINUES = f"{PREFIX}continues"
PAUSED = f"{PREFIX}paused"  # on a Kueue Workload that Rackward has deactivated, and must activate again
RECORD = f"{PREFIX}record"
RELEASED = "rackward-released"  # a ConfigMap, with a key for each released pool
HEARTBEAT = "rackward-heartbeat"  # a ConfigMap; `until` is when Rackward counts as down
SURGES = "rackward-surges"  # a ConfigMap, with a key for each service that has one more replica for a move
GUARD = "rackward-guard"  # an admission policy and its binding, and a ConfigMap that says that they exist
EVIDENCE = "rackward-evidence"  # a Secret in a gang's namespace, with a key for each stall
IDLE = "idle"  # the value of a `held` taint on a node that is kept for a waiting gang
PROVING = "proving"  # the value of a `barred` taint on a node that has yet to pass the site's test

HOSTNAME = "kubernetes.io/hostname"
