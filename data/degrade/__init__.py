"""Corruptions and camera variation, written once for NumPy and PyTorch."""
