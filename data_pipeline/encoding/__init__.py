"""From record batches to codes and numbers: the kinds of column, and the encoder."""
