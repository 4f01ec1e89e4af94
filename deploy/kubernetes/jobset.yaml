# Prefill and decode, which start together or not at all. Each Job has a rack to itself, and is one slice.
# Apply it only to a pool that enforces. In any other, nothing removes the gate.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: llm
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: nvidia.com/gpu.clique  # your racks' label
spec:
  failurePolicy:
    maxRestarts: 10  # a restarted JobSet keeps its nodes
  replicatedJobs:
    - name: prefill
      replicas: 1
      template:
        spec:
          completions: 8
          parallelism: 8
          backoffLimit: 0
          template:
            metadata: &metadata
              labels:
                rackward.dev/managed: "true"
            spec:
              schedulingGates: &gates  # leave this out where the chart injects the gate
                - name: rackward.dev/placement
              restartPolicy: Never
              tolerations: &tolerations
                - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              containers:
                - name: serve
                  image: example.org/prefill:1  # yours
                  resources: &whole-node
                    limits:
                      nvidia.com/gpu: 4
    - name: decode
      replicas: 2
      template:
        spec:
          completions: 16
          parallelism: 16
          backoffLimit: 0
          template:
            metadata: *metadata
            spec:
              schedulingGates: *gates
              restartPolicy: Never
              tolerations: *tolerations
              containers:
                - name: serve
                  image: example.org/decode:1  # yours
                  resources: *whole-node
