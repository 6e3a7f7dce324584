"""Matrix products on oneDNN, with a backward pass."""

from typing import Any

import torch
from torch import Tensor, nn

from rewardserve.backends.cpu import onednn


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return onednn.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_dx, needs_dweight, needs_dbias = context.needs_input_grad
        rows = dy.flatten(0, -2)
        dx = dweight = dbias = None
        if needs_dx:
            dx = onednn.linear(dy, weight.T)
        if needs_dweight:
            dweight = onednn.linear(rows.T, x.flatten(0, -2).T)
        if needs_dbias:
            dbias = rows.sum(0)
        return dx, dweight, dbias


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _Product.apply(x, self.weight, self.bias)
        return y


def use_onednn(model: nn.Module) -> None:
    """Parameters and their names stay as they are, so the model saves as before."""
    for module in model.modules():
        if onednn.AVAILABLE and type(module) is nn.Linear:
            module.__class__ = _Linear
