"""`forecast`: the model's own graphs, run on longer data from each draw's path."""
