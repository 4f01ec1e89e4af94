"""Typed events, policy settings, subjects and the codec."""
