"""Backends: they report facts, and make the host match Rackward's intent."""
