"""Error distributions, response transforms and prior distributions."""
