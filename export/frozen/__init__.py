"""A bundle as one calibrated ONNX file, for hosts that have no Python."""
