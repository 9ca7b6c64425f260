"""What a user launches: the `t2g` command, the same commands as functions, their workers and their run folders."""

from typing import TYPE_CHECKING

from data_pipeline.errors import exports

if TYPE_CHECKING:
    from cluster.api.functions import compare, evaluate, explain, export, load, predict, resume, save, sweep, train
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
__getattr__ = exports(__name__, **{name: "outcomes" if name.startswith("Job") else "api.functions" for name in __all__})
