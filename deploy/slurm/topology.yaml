# Slurm 25.05 and later. Each block is one NVLink domain, which Rackward calls a rack.
#
# In slurm.conf, give administrators a partition over the same nodes that ignores the blocks, so that a
# burn-in or a fabric test can take any set of nodes:
#
#   PartitionName=main  Nodes=ALL Default=YES
#   PartitionName=admin Nodes=ALL Topology=anywhere AllowGroups=root Hidden=YES
---
- topology: racks
  cluster_default: true
  block:
    block_sizes:
      - 18
    blocks:
      - block: r01
        nodes: r01n[01-18]
      - block: r02
        nodes: r02n[01-18]
      - block: r03
        nodes: r03n[01-18]
- topology: anywhere
  cluster_default: false
  flat: true
