"""Comparing models: by their evidence, or by leaving out the future or a group."""
