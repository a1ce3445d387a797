"""The PyMC models, their preconditioning, and the NUTS sampler.

`reference_model` defines the posterior. NUTS runs on `whitened_model`, which is the same posterior
in the coordinates that `preconditioning` or `mixed_preconditioning` chooses.
"""
