"""Exporting trained models to ONNX, in float32 and int8."""
