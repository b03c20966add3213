"""The rows that train, calibrate and test: where they come from, and the role of each. No PyTorch."""
