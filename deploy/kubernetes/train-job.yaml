# A runtime whose jobs Rackward places, and a TrainJob of 32 nodes in two slices.
# Apply it only to a pool that enforces. In any other, nothing removes the gate.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-on-racks
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimitPerIndex: 10  # when one rank is lost, the others often crash too
              maxFailedIndexes: 0
              podFailurePolicy:  # an eviction, as by `kubectl drain`, is not a failure
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
              template:
                metadata:
                  labels:
                    rackward.dev/managed: "true"
                spec:
                  schedulingGates:  # leave this out where the chart injects the gate
                    - name: rackward.dev/placement
                  restartPolicy: Never
                  tolerations:
                    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
                  containers:
                    - name: node
                      image: example.org/train:1  # yours
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: llm
  annotations:
    rackward.dev/slice: "16"
    rackward.dev/restart-safe: "true"  # it resumes from a checkpoint, so it may be moved
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-on-racks}
  trainer:
    numNodes: 32
    command: [torchrun, train.py]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 4  # a whole node
