"""Newton's method on a likelihood and a score that particles estimate."""
