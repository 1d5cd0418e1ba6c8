"""The declaration of an op: its arguments, outputs and shape rule."""
