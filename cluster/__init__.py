"""What a user launches: the `t2g` command, the same commands as functions, their workers and their run folders."""

from typing import TYPE_CHECKING

from data_pipeline.errors import exports

if TYPE_CHECKING:
    from cluster.api.jobs import resume, sweep, train
    from cluster.api.scoring import compare, evaluate, explain, export, load, predict, save
    from cluster.outcomes import JobFailed, JobStopped

__all__ = [
    "JobFailed",
    "JobStopped",
    "compare",
    "evaluate",
    "explain",
    "export",
    "load",
    "predict",
    "resume",
    "save",
    "sweep",
    "train",
]
__getattr__ = exports(
    __name__,
    **dict.fromkeys(("JobFailed", "JobStopped"), "outcomes"),
    **dict.fromkeys(("resume", "sweep", "train"), "api.jobs"),
    **dict.fromkeys(("compare", "evaluate", "explain", "export", "load", "predict", "save"), "api.scoring"),
)
