"""Methods that treat the state as Gaussian: the EKF, the UKF and the Gauss-Newton smoother."""
