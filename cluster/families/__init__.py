"""One `ModelFamily` for each kind of model: networks, Group FHIM and item models."""
