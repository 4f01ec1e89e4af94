"""The site's test: which nodes get it, and what follows from its results."""
