"""The five controllers. Each is a pure function from the state to decisions."""
