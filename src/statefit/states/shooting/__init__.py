"""The likelihood of a model without process noise, by simulation from fitted first states."""
