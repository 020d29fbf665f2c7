"""Reading a stored fit, and checking that a model is the one that made it."""
