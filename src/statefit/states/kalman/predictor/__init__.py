"""The likelihood of an innovations form, whose Kalman filter is its steady-state predictor."""
