"""The formula parser, the term algebra and column expressions."""
