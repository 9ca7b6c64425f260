from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from cluster.families.train_worker import train_worker
from cluster.launch.launcher import Launcher
from cluster.launch.machine import ON_LOOPBACK
from cluster.launch.plan import Plan, WorkerInfo
from cluster.outcomes import JobStopped, Outcome, outcome_of


def _train_here(plan):
    import torch
    import torch.distributed as dist

    threads = torch.get_num_threads()
    with TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        for name, value in ON_LOOPBACK.items():
            patch.setenv(name, value)
        try:
            train_worker(plan, WorkerInfo(), Path(scratch), signals=[])
            return Outcome()
        except (Exception, JobStopped) as error:
            return outcome_of(error)
        finally:
            torch.set_num_threads(threads)
            if dist.is_initialized():
                dist.destroy_process_group()


@pytest.fixture(scope="module")
def one_worker_in_process():
    """A job of one CPU worker trains in pytest's process, as a sweep's trial does, and so loads no library again."""
    in_new_processes = Launcher.run

    def run(launcher, plan):
        if isinstance(plan, Plan) and plan.world_size == 1 and plan.device == "cpu":
            return _train_here(plan)
        return in_new_processes(launcher, plan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launcher, "run", run)
        patch.setattr(Launcher, "forks_here", False)
        yield
