"""Predictions, averages, curves, effects and tests, for a fit and a posterior alike."""
