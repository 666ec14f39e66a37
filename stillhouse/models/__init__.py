"""Network architectures, pretrained weights, and inference in torch or ONNX Runtime."""
