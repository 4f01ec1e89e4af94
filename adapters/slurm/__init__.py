"""Slurm, through its client commands. docs/slurm.md is the manual."""
