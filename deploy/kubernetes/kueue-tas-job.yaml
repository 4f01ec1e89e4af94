# A Job for the queue of kueue-tas-queue.yaml. Kueue places it, and Rackward keeps spares and repairs it.
apiVersion: v1
kind: Service
metadata:
  name: placed
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: placed
---
apiVersion: batch/v1
kind: Job
metadata:
  name: placed
  labels:
    kueue.x-k8s.io/queue-name: tas
spec:
  suspend: true  # until Kueue admits it
  completionMode: Indexed
  completions: 32
  parallelism: 32
  backoffLimitPerIndex: 10  # when one rank is lost, the others often crash too
  maxFailedIndexes: 0
  podFailurePolicy:  # an eviction, as by `kubectl drain`, is not a failure
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}, {type: TerminatedByKueue}]
  template:
    metadata:
      labels:
        rackward.dev/managed: "true"
      annotations:
        # With slices alone, Kueue 0.19.2 cannot replace one node, and restarts all pods.
        kueue.x-k8s.io/podset-preferred-topology: nvidia.com/gpu.clique
        kueue.x-k8s.io/podset-slice-required-topology: nvidia.com/gpu.clique
        kueue.x-k8s.io/podset-slice-size: "16"
        rackward.dev/restart-safe: "true"
    spec:
      restartPolicy: Never
      subdomain: placed
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        # Rackward keeps nodes for this Job alone by a taint with this value, so no other should use it.
        - {key: rackward.dev/held, value: default.placed, effect: NoSchedule}
      containers:
        - name: train
          image: example.org/train:1
          command: [torchrun]
          args:
            - --nnodes=32
            - --nproc-per-node=4
            - --node-rank=$(RANK_OF_NODE)
            - --master-addr=placed-0.placed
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
