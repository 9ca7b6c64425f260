"""A reader for each format of file. `file_reader` says what a reader does, and `table.READERS` lists them."""
