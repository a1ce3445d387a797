"""The model as arrays: parameters, predictors, likelihood, prior and posterior approximations."""
