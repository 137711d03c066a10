"""Fast paths. Each gives the results of the plain filter; `kalman.plan` says when it is taken."""
