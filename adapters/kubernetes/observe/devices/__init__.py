"""Dynamic Resource Allocation: what nodes offer, what pods claim, and NVIDIA's ComputeDomains."""
