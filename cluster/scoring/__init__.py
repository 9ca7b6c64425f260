"""What the families score with: the interface of a trained model, the scoring loop, and the ONNX export."""
