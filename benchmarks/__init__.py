"""Measures Rackward against its targets. Run `make bench`."""
