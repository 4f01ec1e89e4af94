# 16 to 64 workers, which come and go in slices of 16: `kubectl scale pytorchjob elastic --replicas=48`.
# Apply it only to a pool that enforces. In any other, nothing removes the gate.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: elastic
spec:
  elasticPolicy: {rdzvBackend: c10d, minReplicas: 16, maxReplicas: 64, maxRestarts: 100}
  pytorchReplicaSpecs:
    Worker:
      replicas: 32
      restartPolicy: OnFailure  # with Never, Kubeflow fails the job when a pod is deleted
      template:
        metadata:
          labels:
            rackward.dev/managed: "true"
          annotations:
            rackward.dev/slice: "16"
        spec:
          schedulingGates:  # leave this out where the chart injects the gate
            - name: rackward.dev/placement
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: pytorch
              image: example.org/train:1  # yours
              command: [torchrun, --nproc-per-node=4, train.py]
              resources:
                limits:
                  nvidia.com/gpu: 4  # a whole node
