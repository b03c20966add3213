"""A bundle on disk: its manifest, promise, factors and graphs."""
