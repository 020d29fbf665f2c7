"""`diagnose`: whether a run can be trusted."""
