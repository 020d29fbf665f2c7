"""Learning the surrogate from gradients, in a time that grows about as the parameters do."""
