"""The locations that hold arrays, and the host, which core provides."""
