"""Unbiased estimates of the likelihood, each a pure function of θ, seeds and settings."""
