"""From options and data to a model, round by round."""
