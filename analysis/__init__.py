"""What the state and the log mean, for people: status, stories and measures."""
