"""Particle marginal Metropolis–Hastings: its moves, their warm-up, and the PyMC step."""
