"""Local and S3 paths, atomic writes, locks, and the cache of remote files."""
