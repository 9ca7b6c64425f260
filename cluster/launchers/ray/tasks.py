"""A task of a preparation, on a Ray worker. Each such worker imports this file, so it stays free of Ray Train."""

import os
from typing import Any

import ray

from cluster.launchers.plan import not_shared
from data_pipeline.preparation.journal import PreparationTask


def run_task(environment: dict[str, str], pickled: bytes) -> tuple[Any, BaseException | None]:
    """Return its result or its error. It is unpickled here, once its S3 paths can find their keys."""
    os.environ.update(environment)
    try:
        task: PreparationTask = ray.cloudpickle.loads(pickled)
        return task(lambda _: None), None
    except FileNotFoundError as error:
        return None, not_shared(error.filename or error)
    except Exception as error:
        return None, error
