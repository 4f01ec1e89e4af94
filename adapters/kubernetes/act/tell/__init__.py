"""What owners and administrators see with `kubectl`: Events, and a condition on pods."""
