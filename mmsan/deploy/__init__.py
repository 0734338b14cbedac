"""Exporting a model to ONNX, quantizing it, and running the file."""
