# docs/install/helm.md has the steps, and docs/reference/settings.md the keys of the config.

# No image is published: build deploy/Dockerfile, push it, and name it here.
image:
  repository: rackward
  tag: ""  # else the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# If one copy dies, another drives Kubernetes within seconds.
replicas: 2

# Rackward has no right to write unless this, or the mode of a pool, is enforce.
mode: observe
# Create again a Job that failed with a fault. It adds the right to create Jobs in every namespace.
restartFailedJobs: false

# Gangs with the annotation rackward.dev/progress or rackward.dev/hang-after are watched for hangs.
# Each namespace must exist, and gets a Role.
progress:
  # Rackward may read the log of any pod in these.
  namespaces: []
  # In these of them, once a pool enforces, it may also exec into any pod, to find the rank that has hung.
  evidenceNamespaces: []

# A node comes back into service only once this command has passed on it. See docs/install/helm.md.
validation:
  # Once a pool enforces, it adds the right to create pods, and to read their logs, in this namespace.
  enabled: false
  # This, and any other key of [validation], such as `timeout`, goes into the config as it is.
  command: [sh, -c, "nv-hostengine >/dev/null || exit 127; exec dcgmi diag --run 2 --json"]
  pod:
    image: ""  # for that command, one with DCGM and its diagnostics
    # With no GPUs such as amd.com/gpu here, and no resourceClaims, its limit is nvidia.com/gpu: 4.
    resources: {}
    # Your GPU nodes' own taints. Rackward adds the tolerations for its own.
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    # These are a container's.
    env: []
    volumeMounts: []
    securityContext: {}
    # These are a pod's.
    annotations: {}
    volumes: []
    resourceClaims: []
    runtimeClassName: ""
    hostNetwork: false

# These go into the config as they are.
cluster: default
backend: {}
policy: {}
pools: {}
classes: []
rules: []

nats:
  # Your own server or cluster, without credentials. If it is empty, the chart runs one server.
  url: ""
  replicas: 1
  tlsFirst: false
  # A Secret of yours, and which of its keys hold what.
  secret: ""
  keys:
    url: ""  # the URL with TOKEN@ or USER:PASSWORD@, in place of `url` above
    creds: ""
    nkey: ""
    tlsCa: ""
    tlsCert: ""
    tlsKey: ""
  bundled:
    image: nats:2.11-alpine
    # A Secret of yours with the key `token`, `agent-token` for agents, and `viewer-token` for the console.
    # If it is empty, the chart makes one.
    tokenSecret: ""
    # A Secret of yours with the keys `tls.crt`, `tls.key` and `ca.crt`. If it is empty, the chart makes one.
    tlsSecret: ""
    storage: 10Gi
    storageClass: ""
    networkPolicy: true
    resources:
      requests: {cpu: 100m, memory: 256Mi}

# Adds the scheduling gate to pods with the label rackward.dev/managed=true.
gateInjection:
  enabled: false
  namespaceSelector: {}

# An AdmissionCheck for Kueue 0.15 or later, which admits a gang only once it has nodes. Name it in your
# ClusterQueues. It adds the right to change the status of Workloads, in observe mode too.
admissionCheck:
  enabled: false
  name: rackward

# While Rackward is down, pins replaced pods to their old nodes, and after fail_open_after lifts its taints.
# It runs only if a pool enforces, or with admissionCheck, for which it then answers.
watchdog:
  enabled: true
  every: 1m
  # Also hand the waiting gangs that can run whole to kube-scheduler, which will not keep them inside racks.
  ungate: false
  resources:
    requests: {cpu: 50m, memory: 256Mi}

# A privileged pod on each GPU node, which reports the node's health. See docs/install/agent.md.
agent:
  enabled: false
  nodeSelector: {nvidia.com/gpu.present: "true"}
  # The runtime that gives a container nvidia-smi, where that is not the default one.
  runtimeClassName: ""
  interval: 30s
  # More flags of `rackward agent`, such as ["--nics=4", "--ignore-nic=mlx5_bond_*"].
  args: []
  # A Secret with the keys of nats.keys, for a user of the agents' own. It is needed with nats.secret.
  natsSecret: ""
  resources:
    requests: {cpu: 20m, memory: 128Mi}

# Metrics and alerts name the jobs and nodes in trouble. /metrics has no sign-in, so any pod that reaches it can read them.
namesInMetrics: false
# The console, in a pod of its own behind a Service. It only reads the log. See docs/operate/console.md.
console:
  enabled: false
  # A Secret of yours with the key `token`. If it is empty, the chart makes one.
  tokenSecret: ""
  # The host names of your Ingress or proxy. The Service's own names and localhost need no entry.
  hosts: []
  # Where people reach it, such as https://rackward.example.org/. Notifications link there.
  url: ""
  # With nats.secret, a Secret with the keys of nats.keys, for a user that may only read. Else it uses Rackward's.
  natsSecret: ""
  resources:
    requests: {cpu: 100m, memory: 512Mi}

# Notifications: docs/operate/notifications.md
notify:
  # A Secret of yours, with an Apprise URL in each key that `endpoints` names.
  secret: ""
  # Such as [{key: slack}, {key: pager, kinds: [job_lost]}]. `kinds` is the config's `on`, which YAML reads as true.
  endpoints: []

# For the Prometheus Operator. Give each the labels that your Prometheus selects, such as {release: prometheus}.
podMonitor:
  enabled: false
  labels: {}
  interval: ""  # such as 30s; else that of your Prometheus
# The alerts of alerts.yaml.
prometheusRule:
  enabled: false
  labels: {}

resources:
  requests: {cpu: 500m, memory: 512Mi}
# For every pod of the chart but the agents and the tests. Keep them off the GPU racks.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
