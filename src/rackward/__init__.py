"""Rack-local placement, repair and defrag for fleets of NVL72-class GPU racks."""
