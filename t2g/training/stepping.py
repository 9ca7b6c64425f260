"""What the LightningModules of tables and of logs share: the step's number, the state to save, and the scores."""

from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch import Tensor

from t2g.distributed.choice import choose_store
from t2g.distributed.transports import ProcessGroupTransport, Transport
from t2g.optimization.learner import Learner

SHARED_TABLE = "average.embedding.table"


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}/"): each for name, each in state.items() if name.startswith(f"{prefix}/")}


class SteppedModule(LightningModule):
    """A `Learner` under Lightning."""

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
        self.transport: Transport = ProcessGroupTransport()
        """How workers exchange their gradients. Set it before `fit`."""
        self._restored_step = 0
        self._restored: dict[str, Tensor] = {}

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
        """Steps taken, those before `restore` included."""
        return self.learner.step

    def training_state(self) -> dict[str, Tensor]:
        """With `step`, all that decides the steps to come: weights, the reward's statistics, the optimisers' sums."""
        self.learner.check_finite()
        state = {f"module/{name}": values for name, values in self.state_dict().items() if name != SHARED_TABLE}
        for i, optimizer in enumerate(self.trainer.optimizers):
            for index, sums in optimizer.state_dict()["state"].items():
                state |= {f"optimizer{i}/{index}/{name}": values for name, values in sums.items()}
        return state

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        """Call before `fit`, with what `training_state` gave."""
        self.learner.step = self._restored_step = step
        shared = {SHARED_TABLE: state["module/network.embedding.table"]} if SHARED_TABLE in self.state_dict() else {}
        self.load_state_dict(_under("module", state) | shared)
        self._restored = {name: values for name, values in state.items() if not name.startswith("module/")}

    def save_model(self, path: Path) -> None:
        """The model to use, without what only training needs."""
        raise NotImplementedError

    def open_store(self) -> None:
        """Call first in `configure_optimizers`, by when the workers have formed their process group."""
        self.learner.store = choose_store(self.learner.store.table, self.trainer.world_size, self.transport)

    def on_train_start(self) -> None:
        learner = self.learner
        learner.step = self._restored_step + self.global_step
        learner.schedule_steps = self.steps or int(self.trainer.estimated_stepping_batches)
        for i, optimizer in enumerate(self.trainer.optimizers if self._restored else []):
            indices = {name.split("/")[0] for name in _under(f"optimizer{i}", self._restored)}
            sums = {int(index): _under(f"optimizer{i}/{index}", self._restored) for index in indices}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": sums})
        self._restored = {}
        # Lightning counts a step for each call on one of its wrappers, so the table's optimiser stays unwrapped.
        learner.dense_optimizer = cast(list[Any], self.optimizers())[0]

    def on_validation_epoch_end(self) -> None:
        self._log_scores("valid")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        scores = self.scores.compute()
        self.scores.reset()
        self.log_dict({f"{split}_{name}": value for name, value in scores.items()}, sync_dist=True, reduce_fx="max")
