"""The site's test of nodes, as a batch job in a reservation of its own."""
