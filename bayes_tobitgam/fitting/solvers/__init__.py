"""Newton's method and the Laplace approximation, for models with independent rows."""
