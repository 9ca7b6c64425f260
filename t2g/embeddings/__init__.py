"""Where the embedding table lives in training: in one process, replicated or sharded."""
