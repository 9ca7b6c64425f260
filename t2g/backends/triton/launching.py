"""Kernels with their arguments bound, and runs of them captured in a CUDA graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

USUAL_WARPS = 4


class Launch:
    """A kernel and its grid. Each of its parameters takes the value of the same name in `arguments`."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
        self.kernel = kernel
        self.name: str = kernel.fn.__name__
        self.grid = grid
        self.arguments = {name: arguments[name] for name in kernel.arg_names}
        self.settings = {"num_warps": arguments["warps"].get(self.name, USUAL_WARPS), "num_stages": 1}

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments, **self.settings)

    def compile(self) -> Any:
        """Triton's compiled kernel. Nothing runs."""
        return self.kernel.warmup(**self.arguments, **self.settings, grid=self.grid)


class Replay:
    """Launches that always run together. On a GPU they are one CUDA graph, which costs the host one call."""

    def __init__(self, launches: Sequence[Callable[[], object]], device: torch.device) -> None:
        self.launches = launches
        self.graph = self._capture(device) if device.type == "cuda" else None

    def __call__(self) -> None:
        if self.graph:
            self.graph.replay()
        else:
            self._launch()

    def _launch(self) -> None:
        for launch in self.launches:
            launch()

    def _capture(self, device: torch.device) -> torch.cuda.CUDAGraph:
        for launch in self.launches:
            if isinstance(launch, Launch):
                launch.compile()[1, 1, 1]  # indexing loads it onto the device, which has no place in a capture
        graph = torch.cuda.CUDAGraph()
        # The loader's and NCCL's threads keep calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"):
            self._launch()
        return graph
