"""The kinds of column, one module each. `feature_kind` says what a kind does, and `kind_registry` lists them."""
