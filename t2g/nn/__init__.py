"""Embeddings, layers and the network that every model builds on."""
