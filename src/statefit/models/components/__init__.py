"""Time-series models as sums of components (Harvey, 1989; Durbin and Koopman, 2012, chapter 3)."""
