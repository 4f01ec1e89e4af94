"""Real training that swaps a node, shrinks by a slice and grows back."""
