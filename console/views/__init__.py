"""Makes each document from a survey. Figures and sentences come from `analysis`, like the commands'."""
