# One to four replicas of 16 nodes. Each replica is in one rack, and Ray's autoscaler adds and removes them.
# Apply it only to a pool that enforces. In any other, nothing removes the gate.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {}
    template:  # it has no GPUs, so kube-scheduler places it
      spec:
        containers:
          - name: ray-head
            image: example.org/ray:1  # yours
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      numOfHosts: 16
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata:
          labels:
            rackward.dev/managed: "true"
        spec:
          schedulingGates:  # leave this out where the chart injects the gate
            - name: rackward.dev/placement
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: example.org/ray:1
              resources:
                limits: {cpu: "128", memory: 800Gi, nvidia.com/gpu: 4}
