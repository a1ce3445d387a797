"""Array types, argument validation, JIT compilation, the lazy matrix and resource limits."""
