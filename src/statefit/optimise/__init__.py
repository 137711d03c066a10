"""Maximising an objective over a vector. Nothing here knows of models or data."""
