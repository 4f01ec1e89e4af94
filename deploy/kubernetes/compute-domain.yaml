# A Job whose pods share GPU memory over NVLink. It needs NVIDIA's DRA driver, 25.8 or later.
# Rackward chooses the nodes, and the IMEX domain follows the pods there, so they need no pod affinity.
# A node can be in one domain only: give each Job its own.
# Its limit of nvidia.com/gpu works with the device plugin, and where DRA serves that resource. Where GPUs
# must be claimed, drop the limit, and uncomment the two lines about `gpus`. See docs/run-jobs/dra.md.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: moe
spec:
  numNodes: 0  # no pod waits for the others' IMEX daemons
  channel:
    resourceClaimTemplate:
      name: moe-imex  # the driver creates it
---
apiVersion: resource.k8s.io/v1  # Kubernetes 1.34. Leave this object out if you claim no GPUs.
kind: ResourceClaimTemplate
metadata:
  name: four-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: gpu.nvidia.com, count: 4}
---
apiVersion: v1
kind: Service
metadata:
  name: moe
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: moe
---
apiVersion: batch/v1
kind: Job
metadata:
  name: moe
spec:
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
        rackward.dev/slice: "16"
        rackward.dev/restart-safe: "true"
    spec:
      schedulingGates:
        - name: rackward.dev/placement
      restartPolicy: Never
      subdomain: moe
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      resourceClaims:
        - {name: imex, resourceClaimTemplateName: moe-imex}
        # - {name: gpus, resourceClaimTemplateName: four-gpus}
      containers:
        - name: train
          image: example.org/train:1
          command: [torchrun]
          args:
            - --nnodes=16
            - --nproc-per-node=4
            - --node-rank=$(RANK_OF_NODE)
            - --master-addr=moe-0.moe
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
            claims:
              - name: imex
              # - name: gpus
