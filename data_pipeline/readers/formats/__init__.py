"""A reader for each format of file. `interface` says what a reader does, and `registry` chooses one."""
