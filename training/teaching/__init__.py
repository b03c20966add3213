"""A large frozen model, or a bundle, teaches the small encoder."""
