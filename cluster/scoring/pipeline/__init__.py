"""pipeline.onnx: the encoder and the model as one ONNX graph, which takes raw columns."""
