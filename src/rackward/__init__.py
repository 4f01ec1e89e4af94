"""Rack-local placement, repair and defrag for fleets of NVL72-class GPU racks.

Only `rackward.node.rejoin` is a public module. All others are private, and may change in any release.
"""
