"""How a tight prior of each family moves each kind of parameter, in a fit and in a posterior."""

import pandas as pd

from simulations.prior_families import PARAMETERS, compare_fit_and_posterior

if __name__ == "__main__":
    table = pd.concat({argument: compare_fit_and_posterior(argument) for argument in PARAMETERS})
    print(table.round(3).to_string())
