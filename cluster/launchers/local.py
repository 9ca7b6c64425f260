"""The launcher for this machine, which also gives the others their form."""

from collections.abc import Iterator, Sequence
from typing import Any

from cluster.devices import choose_device
from cluster.endings import Ending, on_signals
from cluster.launch import run_workers
from cluster.launchers.options import LaunchOptions
from cluster.options import JobOptions
from cluster.plan import Layout, Plan, Seat
from data_pipeline.errors import InputError
from data_pipeline.journal import Advance, Task, in_threads


class Launcher:
    def __init__(self, options: LaunchOptions) -> None:
        self.options = options

    def layout(self, training: JobOptions) -> Layout:
        """Refuses what can never be had."""
        if (self.options.nodes or 1) > 1:
            raise InputError("--nodes needs --launcher ray or slurm, or a start under torchrun or srun.")
        workers = training.workers
        return Layout(workers=workers, size=workers, device=choose_device(training.device, workers))

    def spread(self, tasks: Sequence[Task], advance: Advance) -> Iterator[Any]:
        """Run the tasks of a preparation."""
        return in_threads(tasks, advance)

    def run(self, plan: Plan) -> Ending:
        signals: list[int] = []
        with on_signals(signals.append):
            return run_workers(plan, Seat(), plan.workers, signals)
