"""Likelihoods, scores, filters and smoothers for a given model."""
