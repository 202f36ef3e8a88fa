"""`check_loss`: what a new loss looks like to a booster."""
