"""The place of Group FHIM in the import layers. It has no public names."""

__all__: list[str] = []
