"""Group FHIM on a dataset folder: its columns, its fit and its stored model."""
