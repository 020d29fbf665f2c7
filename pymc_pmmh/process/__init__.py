"""`MarkovProcess` as a PyMC distribution."""
