"""What a trial asks of the Ray cluster, and whether that can ever be had."""

from cluster.launchers.plan import Layout
from cluster.launchers.ray.inventory import node_types
from cluster.launchers.ray.launcher import RayLauncher
from cluster.runs.configuration import Configuration
from cluster.sweeps.options import SweepOptions
from data_pipeline.core.errors import InputError

MOST_SLOTS = 1000


Bundle = dict[str, float]
"""Resources that Ray sets aside on one node."""


class Resources:
    """Turns a trial's options into bundles for Ray."""

    def __init__(self, launcher: RayLauncher, options: SweepOptions, one_node: bool) -> None:
        """one_node: the cluster will never have another."""
        self.launcher = launcher
        self.options = options
        self.one_node = one_node
        self.nodes = launcher.options.nodes or 1
        self.node_types = node_types()

    def of(self, config: Configuration) -> tuple[Layout, list[Bundle]]:
        """With `--nodes` there is a bundle for each node. Otherwise each worker has one, so a trial may span nodes."""
        workers = config.training.workers
        world_size = workers * self.nodes
        device = self.launcher.device(config.training.device)
        bundles = self.nodes if self.nodes > 1 or self.one_node else workers
        bundle_workers = world_size // bundles
        bundle: Bundle = {"CPU": self.launcher.cpus * bundle_workers}
        if device == "gpu":
            bundle["GPU"] = self.options.gpu_share if world_size == 1 else bundle_workers
        return Layout(nodes=self.nodes, workers=workers, world_size=world_size, device=device), [bundle] * bundles

    def slots(self, config: Configuration) -> int:
        """How many such trials fit at once. Refuses one that never will."""
        _, bundles = self.of(config)
        capacity = self._capacity(bundles[0])
        if capacity < len(bundles):
            wanted = " and ".join(f"{count:g} {name}(s)" for name, count in bundles[0].items())
            raise InputError(
                f"a trial needs {len(bundles)} x {wanted}, and the Ray cluster can supply {capacity:.0f}. "
                "Lower --workers, --nodes or --cpus-per-worker, or add nodes."
            )
        return int(min(capacity / len(bundles), self.options.concurrent or MOST_SLOTS))

    def _capacity(self, bundle: Bundle) -> float:
        """How many such bundles the cluster can hold."""
        capacity = 0.0
        for kind in self.node_types:
            on_each_node = int(min(kind.resources.get(name, 0) / amount for name, amount in bundle.items()))
            if self.nodes > 1:
                on_each_node = min(on_each_node, 1)
            if on_each_node:
                capacity += on_each_node * kind.most
        return capacity
