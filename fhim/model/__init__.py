"""The model and its objective: standardised columns, losses and the group penalty."""
