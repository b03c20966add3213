"""Risk control on plain arrays. Nothing here knows of bundles."""
