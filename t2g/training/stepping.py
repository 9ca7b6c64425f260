"""What the LightningModules of tables and of logs share: the step's number, the state to save, and the scores."""

from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch import Tensor

from t2g.distributed.choice import store_of_whole_table
from t2g.distributed.transports import ProcessGroupTransport, Transport
from t2g.judging.scores import THRESHOLDS
from t2g.judging.thresholds import Threshold
from t2g.optimization.learner import Learner

TABLE = "network.embedding.table"
SHARED_TABLE = "average.embedding.table"
"""The average's table is the network's own, so it is saved only once."""


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}/"): each for name, each in state.items() if name.startswith(f"{prefix}/")}


class SteppedModule(LightningModule):
    """A `Learner` under Lightning.

    The weights, the optimisers' state and the step's number decide all later steps. They come back either from
    Lightning's checkpoint or, through `restore`, from plain arrays. Both ways end in `on_train_start`.
    """

    options: Any
    network: Any
    scores: Any
    rows: int

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.learner = learner
        self.reward = learner.reward
        self.network = learner.network
        self.options = learner.options
        self.steps: int | None = None
        """The length of the learning rates' schedule. By default it is the Trainer's."""
        self.world_size: int | None = None
        """The number of workers in the process group. By default it is the Trainer's."""
        self.transport: Transport = ProcessGroupTransport()
        """How workers exchange their gradients. Set it before `fit`."""
        self.thresholds: list[Threshold] | None = None
        """For a rare class, those that the latest validation has chosen."""
        self._uncounted_steps = 0
        """Steps taken that the Trainer's `global_step` lacks, such as those before `restore`."""
        self._optimizer_state: dict[str, Tensor] = {}
        """From `restore`, until there are optimisers to take it."""

    @property
    def provisional(self) -> bool:
        """Whether the model is still being pretrained, so that any later one replaces it, better or not."""
        return False

    @property
    def steps_at_once(self) -> int:
        """If more than 1, `training_step` is fastest on `Batches` of so many steps. Known once `fit` has begun."""
        return 1

    @property
    def step(self) -> int:
        """Steps taken, those before resuming included."""
        return self.learner.step

    @property
    def wants_stop(self) -> bool:
        """Set on any one worker, this shows in the next step's `stop` on all of them."""
        return self.learner.wants_stop

    @wants_stop.setter
    def wants_stop(self, wanted: bool) -> None:
        self.learner.wants_stop = wanted

    @property
    def asynchronous(self) -> bool:
        """Whether the step has no shape that depends on the data, as on a GPU. Set it before `fit`."""
        return self.learner.asynchronous

    @asynchronous.setter
    def asynchronous(self, wanted: bool) -> None:
        self.learner.asynchronous = wanted

    @property
    def is_sharded(self) -> bool:
        """Whether each worker holds only a share of the table. All of them then save together."""
        return self.learner.store.is_sharded

    def write_sharded_state(self, run: Path, folder: str) -> dict[str, Any]:
        """Write what `training_state` lacks because it is sharded. Returns each name's record for a `StoredTable`."""
        return {}

    def calibrate(self) -> None:
        """Set what no gradient trains, before the model is validated or kept."""

    def save_model(self, path: Path) -> None:
        """The model to use, without what only training needs."""
        raise NotImplementedError

    def training_state(self) -> dict[str, Tensor]:
        """The weights, the reward's statistics and the optimisers' state, as flat tensors that need no pickle."""
        self.learner.check_finite()
        state = {f"module/{name}": values for name, values in self.state_dict().items() if name != SHARED_TABLE}
        for i, optimizer in enumerate(self.trainer.optimizers):
            for index, sums in optimizer.state_dict()["state"].items():
                state |= {f"optimizer{i}/{index}/{name}": values for name, values in sums.items()}
        return state

    def restore(self, step: int, state: dict[str, Any]) -> None:
        """Call before `fit`, with what `training_state` gave after that step, and any `StoredTable`."""
        weights = _under("module", state)
        if SHARED_TABLE in self.state_dict():
            weights[SHARED_TABLE] = weights[TABLE]
        self.load_state_dict(weights)
        self._optimizer_state = {name: values for name, values in state.items() if not name.startswith("module/")}
        self._resume_at(step, global_step=0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.learner.check_finite()
        checkpoint["steps_taken"] = self.step

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning itself loads the weights, the optimisers' state and the loader's place."""
        global_step = checkpoint.get("global_step", 0)
        self._resume_at(checkpoint.get("steps_taken", global_step), global_step)

    def _resume_at(self, step: int, global_step: int) -> None:
        self.learner.step = step
        self._uncounted_steps = step - global_step

    def open_store(self) -> None:
        """Call first in `configure_optimizers`, by when the workers have formed their process group."""
        world_size = self.world_size or self.trainer.world_size
        if not self.is_sharded:
            self.learner.store = store_of_whole_table(self.learner.store.table, world_size, self.transport)

    def on_train_start(self) -> None:
        learner = self.learner
        learner.step = self._uncounted_steps + self.global_step
        learner.schedule_steps = self.steps or int(self.trainer.estimated_stepping_batches)
        if self._optimizer_state:
            self._load_optimizer_state()
        # Lightning counts a step for each call on one of its wrappers, so the table's optimiser stays unwrapped.
        learner.dense_optimizer = cast(list[Any], self.optimizers())[0]

    def _load_optimizer_state(self) -> None:
        for i, optimizer in enumerate(self.trainer.optimizers):
            own = _under(f"optimizer{i}", self._optimizer_state)
            indices = {name.split("/")[0] for name in own}
            state = {int(index): _under(index, own) for index in indices}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._optimizer_state = {}

    def log_loss(self, loss: Tensor, steps: int = 1) -> None:
        """Log `train_loss` in the first step, and whenever the Trainer writes to its loggers.

        `log` is too slow for every step on a CPU. The loss stays out of the progress bar, which would fetch it from a
        GPU in every step. It is the global batch's, so it needs no reduction.
        steps: how many this call of `training_step` has taken.
        """
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due = interval > 0 and self.global_step % interval < steps
        if is_due or self.global_step <= steps:
            self.log("train_loss", loss, on_step=True, on_epoch=False)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("valid")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        scores = self.scores.compute()
        self.scores.reset()
        thresholds = scores.pop(THRESHOLDS, None)
        if split == "valid":
            self.thresholds = thresholds
        self.log_dict({f"{split}_{name}": value for name, value in scores.items()}, sync_dist=True, reduce_fx="max")
