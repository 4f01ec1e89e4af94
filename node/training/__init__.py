"""Keeps a PyTorch loop training through swaps and resizes. Start at `elastic`. Nothing else imports torch."""
