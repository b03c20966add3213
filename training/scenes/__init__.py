"""Renderers with known factors, to which a generator can be fitted."""
