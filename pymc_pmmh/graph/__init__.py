"""Reading a PyMC model, and turning its parts into kernels over all particles."""
