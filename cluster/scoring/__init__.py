"""What a trained model of any family does with rows: predictions, scores, reasons and the export."""
