"""One folder for each thing that a step graph becomes."""
