"""Device memory, streams, and the launching of compiled plans."""
