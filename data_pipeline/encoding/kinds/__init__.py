"""The kinds of column, one module each. `interface` says what a kind does, and `registry` lists them."""
