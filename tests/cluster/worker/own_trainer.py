"""A user's own script under Lightning's stock DDP. Each process saves what it holds after every step."""

import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer

from data_pipeline import TableDataModule
from t2g import ModelOptions, Table2GraphModule
from t2g.embeddings import replicated


class History(Callback):
    def __init__(self):
        self.averages, self.graphs = [], []

    def on_train_batch_end(self, trainer, module, *_):
        self.averages.append(float(module.reward.average))
        self.graphs.append(module.adjacency().numpy())


if __name__ == "__main__":
    dataset, out, rank, workers = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    dist.init_process_group("gloo", init_method=(out / "store").as_uri(), rank=rank, world_size=workers)
    for kernel, options in (("fused", {}), ("padded", {"frequencies": 4}), ("plain", {"frequencies": 4})):
        replicated.MAX_GATHERED *= kernel != "plain"  # so that its dense sums are all-reduced
        data, history = TableDataModule(dataset, batch_size=100), History()
        module = Table2GraphModule(data, ModelOptions(precision="32", **options))
        module.learner.asynchronous = kernel == "padded"
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            accelerator="cpu", devices=workers, strategy="ddp", max_epochs=2, callbacks=[history], **quiet
        )
        trainer.fit(module, datamodule=data)
        assert (module.kernel_in_use == "fused") == (kernel == "fused")
        state = {name: weights.numpy() for name, weights in module.state_dict().items()}
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        np.savez(out / f"{kernel}-{rank}.npz", averages=history.averages, graphs=history.graphs, **state, **scores)

    trainer.save_checkpoint(out / "last.ckpt")
    loaded = Table2GraphModule.load_from_checkpoint(out / "last.ckpt")
    assert all(np.array_equal(weights, state[name]) for name, weights in loaded.state_dict().items())
    automatic = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cpu", devices=workers, strategy="ddp", max_steps=5, **automatic, **quiet)
    trainer.fit(loaded, datamodule=data)
    np.savez(out / f"loaded-{rank}.npz", **loaded.state_dict())
    dist.destroy_process_group()
