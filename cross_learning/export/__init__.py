"""Files that serve a model without this package: torch.export programs and ONNX graphs."""
