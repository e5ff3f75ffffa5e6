"""ONNX export. `rewrite` respells the reference graph, and torch.onnx translates that."""
