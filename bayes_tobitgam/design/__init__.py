"""From a formula and a table to the model frame and the design matrix."""
