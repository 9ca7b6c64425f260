"""Group FHIM as a job: its workers, its checkpoints and its explanation."""
