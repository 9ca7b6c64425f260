"""Choose between float32 and bfloat16 arithmetic."""

import torch

from t2g.options import LARGE_ROWS


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_precision(asked: str, rows: int, device: torch.device) -> str:
    """'32' or 'bf16'. A small table's steps are too short for bfloat16 to gain anything."""
    if asked != "auto":
        return asked
    return "bf16" if rows >= LARGE_ROWS and has_fast_bf16(device) else "32"
