"""Expectation propagation (EP), for models with random effects or an AR term.

The random effects and the AR term are together called latent terms. A row's latent value is its
linear predictor, including those terms. The noise is the independent error that remains.
"""
