"""The algorithms: fit, spares, holds, repair choice and defrag plans."""
