"""From a call of an op to its kernel."""
