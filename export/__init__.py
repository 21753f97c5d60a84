"""PyTorch to ONNX, with parity checks."""
