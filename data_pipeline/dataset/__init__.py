"""A prepared dataset folder: its schema, its manifest and its shards. Needs no Polars."""
