"""The variant of the optimiser for an objective with Monte Carlo error."""
