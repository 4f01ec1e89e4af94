"""The production controllers on a virtual clock."""
