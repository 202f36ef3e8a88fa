"""Tables, targets and bins."""
