"""States as the part of the past that predicts the future."""
