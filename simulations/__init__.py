"""Simulations with known parameters, shared by the tests and the benchmarks."""
