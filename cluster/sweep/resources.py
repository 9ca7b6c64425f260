"""What a trial asks of the Ray cluster, and whether that can ever be had."""

from math import inf

from cluster.launchers.plan import Layout
from cluster.launchers.ray.inventory import node_types
from cluster.launchers.ray.launcher import RayLauncher
from cluster.runs.configuration import Configuration
from cluster.sweep.options import SweepOptions
from data_pipeline.core.errors import InputError

MOST_SLOTS = 1000


class Resources:
    def __init__(self, launcher: RayLauncher, options: SweepOptions, one_node: bool) -> None:
        self.launcher, self.options, self.one_node = launcher, options, one_node
        self.nodes, self.shapes = launcher.options.nodes or 1, node_types()

    def of(self, config: Configuration) -> tuple[Layout, list[dict[str, float]]]:
        """With `--nodes` a bundle for each node. Otherwise one for each worker, so a trial may span several."""
        workers = config.training.workers
        device = self.launcher.device(config.training.device)
        size, count = workers * self.nodes, self.nodes if self.nodes > 1 or self.one_node else workers
        bundle: dict[str, float] = {"CPU": self.launcher.cpus * size // count}
        bundle |= {"GPU": self.options.gpu_share if size == 1 else size // count} if device == "gpu" else {}
        return Layout(nodes=self.nodes, workers=workers, world_size=size, device=device), [bundle] * count

    def slots(self, config: Configuration) -> int:
        """How many such trials fit at once. Refuses one that never will."""
        bundles = self.of(config)[1]
        each = [(min(has.get(name, 0) / n for name, n in bundles[0].items()) // 1, count) for has, count in self.shapes]
        room = sum(min(fit, 1 if self.nodes > 1 else inf) * count for fit, count in each if fit)
        if room < len(bundles):
            wanted = " and ".join(f"{count:g} {name}(s)" for name, count in bundles[0].items())
            raise InputError(
                f"a trial needs {len(bundles)} x {wanted}, and the Ray cluster can supply {room:.0f}. "
                "Lower --workers, --nodes or --cpus-per-worker, or add nodes."
            )
        return int(min(room / len(bundles), self.options.concurrent or MOST_SLOTS))
