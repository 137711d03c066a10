"""Fitting a model with named parameters."""
