"""A run from outside: its configuration, its status, and opening its folder for a job."""
