"""Muon in float32. PyTorch's orthogonalizes in bfloat16, which many CPUs emulate slowly."""

import torch
from torch import Tensor


class Float32Muon(torch.optim.Muon):
    """Applies the update of `torch.optim.Muon` with its default options, without rounding."""

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                if not self.state[param]:
                    self.state[param]["momentum"] = torch.zeros_like(param)
                momentum = self.state[param]["momentum"].lerp_(param.grad, 1 - group["momentum"])
                update = _orthogonalize(param.grad.lerp(momentum, group["momentum"]), group)
                scale = max(1, param.shape[0] / param.shape[1]) ** 0.5
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(update, alpha=-group["lr"] * scale)


def _orthogonalize(matrix: Tensor, group: dict) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T, group).T
    a, b, c = group["ns_coefficients"]
    matrix = matrix / matrix.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
