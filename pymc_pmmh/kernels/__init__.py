"""Numerical atoms and the filter loop. Nothing here knows of PyMC or PyTensor."""
