"""Capture of a PyTorch model as ONNX, accepted only on measured parity."""
