"""Nonlinear black boxes: a linear model, with units added while they help on held-out data."""
