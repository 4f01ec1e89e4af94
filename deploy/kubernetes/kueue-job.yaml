# A Job for the queue of kueue-queue.yaml, in the same namespace. Its pods appear once Kueue admits it.
# If the queue has Rackward's check, that is once it has nodes. `kubectl describe workload` says why it waits.
# Give it no kueue.x-k8s.io/podset-*-topology annotation.
apiVersion: v1
kind: Service
metadata:
  name: queued
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: queued
---
apiVersion: batch/v1
kind: Job
metadata:
  name: queued
  labels:
    kueue.x-k8s.io/queue-name: racks
spec:
  suspend: true  # until Kueue admits it
  completionMode: Indexed
  completions: 16
  parallelism: 16
  backoffLimitPerIndex: 10  # when one rank is lost, the others often crash too
  maxFailedIndexes: 0
  podFailurePolicy:  # an eviction, as by `kubectl drain`, is not a failure
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels:
        rackward.dev/managed: "true"
      annotations:
        rackward.dev/slice: "8"
        rackward.dev/restart-safe: "true"
    spec:
      schedulingGates:
        - name: rackward.dev/placement
      restartPolicy: Never
      subdomain: queued
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          image: example.org/train:1
          command: [torchrun]
          args:
            - --nnodes=16
            - --nproc-per-node=4
            - --node-rank=$(RANK_OF_NODE)
            - --master-addr=queued-0.queued
            - --master-port=29500
            - train.py
          env:
            - name: RANK_OF_NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 4
