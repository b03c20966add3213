"""One GPU runner, with a binding each for TensorRT and ONNX Runtime."""
