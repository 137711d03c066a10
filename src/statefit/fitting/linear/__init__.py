"""The parts of the estimators for fully parametrised linear models."""
