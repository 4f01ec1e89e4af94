"""Seeded faults against the real `rackward launch`. See docs/develop/testing.md."""
