"""The networks: their embedding, trunk and head, and the baselines."""
