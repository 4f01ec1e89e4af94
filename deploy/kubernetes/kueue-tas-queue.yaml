# A Kueue queue with topology-aware scheduling. Kueue replaces single nodes only if the last level is the hostname.
apiVersion: kueue.x-k8s.io/v1beta2
kind: Topology
metadata:
  name: racks
spec:
  levels:
    - nodeLabel: nvidia.com/gpu.clique  # the label that Rackward takes for the rack
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: nvl72-tas
spec:
  topologyName: racks
  nodeLabels:
    kubernetes.io/os: linux  # Kueue wants one; use that of your GPU nodes
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: tas
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]  # add cpu and memory if your pods request them
      flavors:
        - name: nvl72-tas
          resources:
            - name: nvidia.com/gpu
              nominalQuota: 144  # two whole racks: Rackward's taints keep the spares free
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: tas
spec:
  clusterQueue: tas
