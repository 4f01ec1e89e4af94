"""Holds the defrag planner against an exact optimum, on fleets small enough to search exhaustively."""
