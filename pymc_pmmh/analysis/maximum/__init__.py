"""`find_maximum`: the parameters of greatest likelihood, and their standard errors."""
