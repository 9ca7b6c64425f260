"""Groups of columns, as the user names them."""
