"""The cluster as a fold of events, and the guarantees as checks."""
