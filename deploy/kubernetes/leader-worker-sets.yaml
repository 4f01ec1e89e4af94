# Prefill and decode as two services. Their first groups start together, and then each scales by itself.
# Apply it only to a pool that enforces. In any other, nothing removes the gate.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: prefill
  annotations:
    rackward.dev/starts-with: decode
spec:
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}  # it needs no free nodes to roll
  leaderWorkerTemplate:
    size: 4
    workerTemplate:
      metadata:
        labels:
          rackward.dev/managed: "true"
      spec:
        schedulingGates:  # leave this out where the chart injects the gate
          - name: rackward.dev/placement
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: serve
            image: example.org/prefill:1  # yours
            resources:
              limits:
                nvidia.com/gpu: 4  # a whole node
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: decode
  annotations:
    rackward.dev/starts-with: prefill
spec:
  replicas: 2
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}  # it needs no free nodes to roll
  leaderWorkerTemplate:
    size: 16
    workerTemplate:
      metadata:
        labels:
          rackward.dev/managed: "true"
      spec:
        schedulingGates:  # leave this out where the chart injects the gate
          - name: rackward.dev/placement
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: serve
            image: example.org/decode:1  # yours
            resources:
              limits:
                nvidia.com/gpu: 4  # a whole node
