"""The LightningModules, their schedule and their metrics."""
