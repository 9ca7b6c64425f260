"""What NVIDIA's driver reports, whichever build of torch is installed."""

import os
import subprocess
from dataclasses import dataclass

QUERY = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
SECONDS_TO_ANSWER = 20


@dataclass(frozen=True)
class Gpu:
    """One line of nvidia-smi's answer."""

    name: str
    capability: float
    driver: str

    @property
    def driver_branch(self) -> int:
        return int(self.driver.partition(".")[0])


def gpus_are_hidden() -> bool:
    """Whether the user has told CUDA to show no device."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def installed_gpus() -> list[Gpu]:
    """Empty where there is no driver, or one too old to answer."""
    try:
        answer = subprocess.run(QUERY, capture_output=True, text=True, timeout=SECONDS_TO_ANSWER, check=True)
        rows = [line.rsplit(", ", 2) for line in answer.stdout.strip().splitlines()]
        return [Gpu(name, float(capability), driver) for name, capability, driver in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
