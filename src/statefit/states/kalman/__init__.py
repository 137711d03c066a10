"""Exact inference for linear Gaussian models."""
