"""What a worker trains with: its task, the process group, and the Trainer and callbacks of a LightningModule."""
