"""`diagnose`: whether the sampler worked."""
