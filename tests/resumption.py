"""One small run that many tests break and resume, and the comparison with the same run unbroken."""

import os
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

import numpy as np
import psutil
import pytest

from cluster.checkpoints import checkpoint_steps, opened
from tests.processes import COMMAND, wait_until
from tests.tables import floats, read_csv

STEPS = 532
COMMON = ["--batch-size", "32", "--patience", "0", "--precision", "32", "--device", "cpu", "--validate-every", "70"]
FLAGS = [*COMMON, "--epochs", "7", "--checkpoint-every", "45", "--json"]
ENDLESS = [*COMMON, "--epochs", "1000", "--checkpoint-every", "100", "--json"]


def saved_step(run):
    return max(checkpoint_steps(run), default=0)


@contextmanager
def started(*arguments, command=COMMAND, **options):
    """The command as a process. Its `finish` gives the exit status, stdout and stderr."""
    with TemporaryFile("w+") as out, TemporaryFile("a+") as err:
        process = psutil.Popen([*command, *map(str, arguments)], stdout=out, stderr=err, **options)

        def finish(seconds=420):
            status = process.wait(seconds)
            out.seek(0)
            err.seek(0)
            return status, out.read(), err.read()

        def log():
            """stderr so far."""
            return os.pread(err.fileno(), 1 << 24, 0).decode(errors="replace")

        def reach(run, step):
            wait_until(lambda: saved_step(run) >= step or process.poll() is not None, 240)
            assert process.poll() is None, finish()[2]

        process.finish = finish
        process.log = log
        process.reach = reach
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                kill([process, *process.children(recursive=True)])
            process.wait()


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def last_state(run):
    with opened(run, saved_step(run), check=True) as checkpoint:
        tensors = checkpoint.tensors()
        return {name: (each.whole() if hasattr(each, "whole") else each).numpy() for name, each in tensors.items()}


def assert_same_run(run, unbroken, exact=True):
    """The last weights and the metrics are compared too, since the best model may date from before the break."""
    ours, theirs = last_state(run), last_state(unbroken)
    assert ours.keys() == theirs.keys() and saved_step(run) == saved_step(unbroken)
    metrics, expected = ({**read_csv(x / "metrics.csv"), "seconds": 0, "rows_per_second": 0} for x in (run, unbroken))
    if exact:
        assert all(np.array_equal(ours[name], theirs[name]) for name in ours) and metrics == expected
        for name in ("test_predictions.csv", "graph.csv"):
            assert (run / name).read_bytes() == (unbroken / name).read_bytes()
        ours, theirs = last_state(run / "refit"), last_state(unbroken / "refit")
        assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    else:
        assert metrics["step"] == expected["step"]
        assert all(ours[name] == pytest.approx(theirs[name], abs=1e-3) for name in ours)
        pair = [floats(x / "test_predictions.csv") for x in (run, unbroken)]
        assert pair[0] == pytest.approx(pair[1], abs=1e-4)
