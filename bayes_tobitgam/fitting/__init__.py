"""From a design to a fit: solvers, cross-validation, robust covariance and auxiliary fits."""
