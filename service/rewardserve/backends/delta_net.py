"""The gated delta nets of Qwen3.5 and Qwen3-Next, taught to follow a prefix tree.

Their weights and their kernel stay transformers' own, which is flash-linear-attention's where that is installed.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from rewardserve.backends.recurrence import Recurs, State

# Compiled layers stop here, since the plan is plain Python and new for each batch.
_recur = torch.compiler.disable(lambda recurrence, rule, x_TC: recurrence.recur(rule, x_TC))


def adapt_delta_nets(body: nn.Module) -> bool:
    """Whether it has any. Without a `recurrence` among their arguments, they run as before."""
    nets = [module for module in body.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    for net in nets:
        net.forward = partial(_forward, _DeltaRule(net), net.forward)
    return bool(nets)


class _DeltaRule:
    """A token's inputs are its query, key and value before the convolution, and then its two gates."""

    def __init__(self, net: Any) -> None:
        self.net = net
        self.number = net.layer_idx
        self._history = net.conv_kernel_size - 1
        self._activation = ACT2FN[net.activation]

    def __call__(self, x_BLC: Tensor, lengths_B: Tensor, states: State | None) -> tuple[Tensor, State]:
        net = self.net
        positions = torch.arange(x_BLC.shape[1] + self._history, device=x_BLC.device)
        qkv, write, forget = x_BLC.split([net.conv_dim, net.num_v_heads, net.num_v_heads], dim=-1)
        if states:
            memory, latest = states
        else:
            memory = None
            latest = qkv.new_zeros(len(qkv), self._history, net.conv_dim)
        qkv = torch.cat([latest, qkv], dim=1)
        latest_positions = lengths_B[:, None] + positions[: self._history]
        latest = qkv.take_along_dim(latest_positions[..., None], dim=1)

        q, k, v = self._convolved(qkv).split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
        q = q.unflatten(-1, (net.num_k_heads, -1))
        k = k.unflatten(-1, (net.num_k_heads, -1))
        sharing = net.num_v_heads // net.num_k_heads
        if sharing > 1:
            q = q.repeat_interleave(sharing, dim=2)
            k = k.repeat_interleave(sharing, dim=2)
        # Padding neither writes nor decays, and so leaves the memory as it is.
        real = (positions[: x_BLC.shape[1]] < lengths_B[:, None])[..., None]
        modeling = sys.modules[type(net).__module__]
        outputs, memory = modeling.torch_chunk_gated_delta_rule(
            q,
            k,
            v.unflatten(-1, (net.num_v_heads, -1)),
            g=-net.A_log.float().exp() * functional.softplus(forget.float() + net.dt_bias) * real,
            beta=write.sigmoid() * real,
            initial_state=memory,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return outputs, (memory, latest)

    def _convolved(self, x_BLC: Tensor) -> Tensor:
        """As a sum of shifted rows, since a convolution would want the tokens last."""
        taps = self.net.conv1d.weight[:, 0].T.float().contiguous()
        length = x_BLC.shape[1] - self._history
        total = x_BLC[:, :length] * taps[0]
        for shift in range(1, len(taps)):
            total.addcmul_(x_BLC[:, shift : shift + length], taps[shift])
        mixed: Tensor = self._activation(total).to(x_BLC.dtype)
        return mixed


def _forward(
    rule: _DeltaRule, plain: Callable[..., Any], hidden_states: Tensor, recurrence: Recurs | None = None, **others: Any
) -> Any:
    if recurrence is None:
        return plain(hidden_states=hidden_states, **others)
    net = rule.net
    if hasattr(net, "in_proj_qkvz"):  # Qwen3-Next's products give the parts head by head.
        *qkv, z, b, a = net.fix_query_key_value_ordering(net.in_proj_qkvz(hidden_states), net.in_proj_ba(hidden_states))
    else:
        qkv = [net.in_proj_qkv(hidden_states)]
        z, b, a = (product(hidden_states) for product in (net.in_proj_z, net.in_proj_b, net.in_proj_a))
    outputs = _recur(recurrence, rule, torch.cat([part[0].flatten(1) for part in (*qkv, b, a)], dim=-1))
    gated = net.norm(outputs.reshape(-1, net.head_v_dim), z.reshape(-1, net.head_v_dim))
    return net.out_proj(gated.view(1, -1, net.value_dim))
