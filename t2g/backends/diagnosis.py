"""Whether the step's arithmetic is right on a device."""

import torch

TOLERANCE = 1e-4


def diagnose(device: torch.device) -> tuple[bool, str]:
    """Compares a gather and a product, forward and backward, with float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(64, 16, generator=generator)
    rows = torch.randint(len(table), (256,), generator=generator)
    expected = _gradient(table.double(), rows)
    found = _gradient(table.to(device), rows.to(device)).cpu()
    error = float((found - expected).norm() / expected.norm())
    if error < TOLERANCE:
        return True, f"plain PyTorch agrees with float64 to {error:.0e}"
    return False, f"plain PyTorch differs from float64 by {error:.0e} on {device}. Reinstall torch."


def _gradient(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    table = table.clone().requires_grad_()
    loss = (table[rows] @ table.T).square().mean()
    return torch.autograd.grad(loss, table)[0]
