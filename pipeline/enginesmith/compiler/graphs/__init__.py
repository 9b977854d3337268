"""Reading, writing, editing and running ONNX graphs."""
