"""Inspection and the command line."""
