apiVersion: v2
name: rackward
description: Keeps GPU jobs inside NVL72 racks, swaps in spares, and clears racks for jobs that wait
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"  # scheduling gates are stable
