"""One module for each part of the bench, with a `measure(options)` that yields rows of the table."""
