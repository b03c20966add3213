"""Weights on disk: semint's own files, and other projects' StyleGAN2 checkpoints."""
