"""ONNX export and int8 quantisation."""
