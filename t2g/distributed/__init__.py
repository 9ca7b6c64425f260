"""Who holds the embedding table's rows, and what workers exchange in a step."""
