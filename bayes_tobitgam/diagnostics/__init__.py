"""Residuals, predictive checks, convergence diagnostics and model comparison."""
