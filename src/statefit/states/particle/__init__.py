"""Particle filters and smoothers for nonlinear models."""
