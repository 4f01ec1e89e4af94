"""Notifications: what needs a person, sent through Apprise at least once."""
