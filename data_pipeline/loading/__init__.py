"""From shards to batches: the loaders and the LightningDataModule."""
