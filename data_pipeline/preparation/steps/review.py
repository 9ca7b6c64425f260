"""Warn of what the finished dataset shows."""

import numpy as np

from data_pipeline.dataset.folder import Dataset
from data_pipeline.preparation.checks.suspects import warn_of_leaks
from data_pipeline.preparation.inputs import Job
from data_pipeline.preparation.steps.encode import Encoded, load_encoder


def review_dataset(job: Job, encoded: Encoded) -> None:
    encoder = load_encoder(str(job.out), job.identity)
    training = Dataset(job.out).map("train", 0)
    encoded.warnings.report()
    for coder in encoder.coders:
        coder.review()
    encoded.extremes.report(float(np.median(training.target)))
    warn_of_leaks(encoder.schema, training)
