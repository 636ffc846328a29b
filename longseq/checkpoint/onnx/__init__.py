"""ONNX export. Only `support` can be imported without the `onnx` extra."""
