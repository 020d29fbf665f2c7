"""`one_step_ahead`: filters that see only the data so far, and predictions from them."""
