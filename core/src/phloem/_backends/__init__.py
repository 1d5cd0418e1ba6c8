"""The backend interface, plugin discovery and backend selection."""
