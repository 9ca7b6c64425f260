"""Which columns interact in a trained model, how strongly, and whether held-out labels bear that out."""
