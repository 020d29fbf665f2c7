"""Learning the surrogate from estimates alone, as simulators and black boxes need."""
