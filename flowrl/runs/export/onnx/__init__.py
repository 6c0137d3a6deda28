"""Converts an exported policy to ONNX. It starts from the compiled program, so it needs no source of a network."""
