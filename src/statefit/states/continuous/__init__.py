"""Continuous-time nonlinear models: choosing the steps, and reading results at the samples."""
