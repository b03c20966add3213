"""A user's own ONNX model, made into a bundle's encoder with no PyTorch."""
