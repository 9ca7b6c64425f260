"""Which columns interact in a trained model, the evidence for that, and each row's reasons."""
