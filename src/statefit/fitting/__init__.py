"""Estimators: subspace methods, EM and Newton's method."""
