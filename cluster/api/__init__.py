"""The commands as Python functions. The `t2g` command is a thin shell over them."""
