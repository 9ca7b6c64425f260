"""A program that tries this machine's first GPU, and prints what it found as JSON."""

import json
from dataclasses import asdict

from t2g.devices.opening import probe_gpus

if __name__ == "__main__":
    print(json.dumps(asdict(probe_gpus())))
