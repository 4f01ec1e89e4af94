# A Kueue queue that decides when a job starts, and leaves where to Rackward.
# The flavor must have no topologyName: with one, Kueue places the pods itself.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: nvl72
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: racks
spec:
  namespaceSelector: {}
  # With the chart's admissionCheck.enabled, add this, and a gang takes quota only once it has nodes.
  # Without that value, a queue that names the check admits nothing.
  # admissionChecksStrategy:
  #   admissionChecks: [{name: rackward}]
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]  # add cpu and memory if your pods request them
      flavors:
        - name: nvl72
          resources:
            - name: nvidia.com/gpu
              nominalQuota: 128  # two racks less their spares: 2 x 16 nodes x 4 GPUs
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: racks
spec:
  clusterQueue: racks
