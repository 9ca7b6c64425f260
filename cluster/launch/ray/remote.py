"""A job on a Ray cluster, and the relay between its workers and the command.

The command imports this file, and has no use for Ray Train or torch, which take seconds to load.
"""

import os
import sys
import time
from dataclasses import dataclass
from math import inf
from threading import Lock
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.launch.plan import JobPlan, LaunchOptions, not_shared
from cluster.launch.watchdog import ADVICE
from cluster.outcomes import FAILED, SIGNALLED, Outcome, first_cause, interrupted_twice
from data_pipeline.preparation.journal import PreparationTask
from data_pipeline.progress import add_to_collected, log

SECONDS_BETWEEN_REPORTS = 0.3
QUIET_SECONDS = 5
"""Workers that have not reported for this long are not running."""


@dataclass(frozen=True)
class RayJob:
    """A plan, with what Ray has to know to place its workers."""

    plan: JobPlan
    options: LaunchOptions
    threads: int
    environment: dict[str, str]
    """The command's variables. They travel as an argument, which Ray does not write down as a runtime environment."""
    on_one_node: bool = False

    def run(self, signals: list[int]) -> Outcome:
        """Run the job under `TorchTrainer`, and pass on its logs and the growing list of signals until it ends."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        relay: Any = ray.remote(Relay).options(num_cpus=0, max_concurrency=4, scheduling_strategy=here).remote()
        training = relay.fit.remote(self, relay)
        try:
            return self._watch(relay, training, signals)
        finally:
            has_ended = is_ready(training, 0)
            ray.kill(relay)
            time.sleep(0 if has_ended else 3 * SECONDS_BETWEEN_REPORTS)  # each worker exits at its next report

    def _watch(self, relay: Any, training: Any, signals: list[int]) -> Outcome:
        wanted = f"{self.plan.world_size} worker(s)"
        log.info(f"asking Ray for {wanted}.")
        started = time.monotonic()
        outcomes: list[Outcome] = []
        while True:
            has_ended = is_ready(training, seconds=0.2)
            printed, new_outcomes, quiet_seconds = ray.get(relay.collect.remote(signals))
            sys.stderr.write(printed.decode(errors="replace"))
            sys.stderr.flush()
            add_to_collected(warning for outcome in new_outcomes for warning in outcome.warnings)
            outcomes += new_outcomes
            if any(outcome.permanent for outcome in outcomes):
                return first_cause(outcome for outcome in outcomes if outcome.permanent)

            running = quiet_seconds < QUIET_SECONDS
            if interrupted_twice(signals) or (signals and not has_ended and not running):
                return Outcome(SIGNALLED + signals[0])
            if has_ended:
                reason = ray.get(training)
                if not reason:
                    return first_cause(outcomes[-self.plan.world_size :])
                return Outcome(SIGNALLED + signals[0]) if signals else self._failure(reason, outcomes)
            for outcome in new_outcomes:
                if outcome.failed and self.options.max_restarts:
                    cause = "a worker lost the others." if outcome.secondary else outcome.message
                    log.warning(f"{cause} The job restarts from its last checkpoint.")
            if min(quiet_seconds, time.monotonic() - started) > self.plan.wait_seconds:
                advice = "See what holds its nodes with 'ray status', or raise --wait-minutes."
                return Outcome(FAILED, f"Ray did not supply {wanted} in time. {advice}")

    def _failure(self, reason: str, outcomes: list[Outcome]) -> Outcome:
        """The outcome of a job that Ray Train gave up for this reason, after the workers had reported `outcomes`."""
        failures = [outcome for outcome in outcomes if outcome.failed]
        cause = first_cause([*failures[-self.plan.world_size :], Outcome(FAILED, reason, secondary=True)])
        restarts = self.options.max_restarts
        preface = f"Ray gave up after {restarts} restart(s): " if restarts else ""
        return Outcome(FAILED, preface + cause.message)


def is_ready(call: Any, seconds: float) -> bool:
    ready, _ = ray.wait([call], timeout=seconds)
    return bool(ready)


class Relay:
    """An actor that carries logs and outcomes to the command, and signals to the workers. Ray Train ends with it."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.last_report = -inf
        self.log: list[bytes] = []
        self.outcomes: list[Outcome] = []
        self.signals: list[int] = []
        self.hosts: dict[int, str] = {}

    def fit(self, job: RayJob, own_handle: Any) -> str | None:
        from cluster.launch.ray.trainer import fit

        return fit(job, own_handle)

    def report(self, rank: int, host: str, log: bytes, outcome: Outcome | None) -> list[int]:
        """Take a worker's log and outcome, and return the signals that the command has had."""
        with self.lock:
            self.last_report = time.monotonic()
            self.hosts[rank] = host
            self.log.append(log)
            if outcome:
                self.outcomes.append(outcome)
            return self.signals

    def lose(self, rank: int, is_silent: bool) -> None:
        """Record a worker that has ended without an outcome."""
        host = self.hosts.get(rank, "unknown")
        if is_silent:
            fault = f"worker {rank} on {host} is cut off or frozen. {ADVICE}"
        else:
            fault = f"worker {rank} has died. Did node {host} run out of memory, or was it lost?"
        with self.lock:
            self.outcomes.append(Outcome(FAILED, fault))

    def collect(self, signals: list[int]) -> tuple[bytes, list[Outcome], float]:
        """Take the command's signals. Returns the new log and outcomes, and the seconds since the last report."""
        with self.lock:
            news = b"".join(self.log), self.outcomes, time.monotonic() - self.last_report
            self.log = []
            self.outcomes = []
            self.signals = signals
            return news


def run_task(environment: dict[str, str], pickled: bytes) -> tuple[Any, BaseException | None]:
    """Run a task, and return its result or its error. It is unpickled here, once its S3 paths can find their keys."""
    os.environ.update(environment)
    try:
        task: PreparationTask = ray.cloudpickle.loads(pickled)
        return task(lambda _: None), None
    except FileNotFoundError as error:
        return None, not_shared(error.filename or error)
    except Exception as error:
        return None, error
