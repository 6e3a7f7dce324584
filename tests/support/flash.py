"""What stands in on a CPU for torch's `varlen_attn`."""

from itertools import pairwise

import torch


def stand_in(
    q, k, v, query_edges, key_edges, most_queries, most_keys, *, scale, window_size, return_aux=None, top_left=False
):
    """FlashAttention's documented rule: query i sees keys from i + shift - left to i + shift + right.

    The log of each row's total comes as [heads, tokens], and has no gradient.
    """
    assert q.shape[-1] <= 256
    assert query_edges.dtype == key_edges.dtype == torch.int32 and query_edges[-1] == len(q)
    outputs, totals, (left, right) = [], [], window_size
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    for (a, b), (c, d) in zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True):
        assert b - a <= most_queries and d - c <= most_keys
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - (0 if top_left else (d - c) - (b - a))
        hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]).mul(scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d]))
        totals.append(scores.detach().logsumexp(-1))
    return (torch.cat(outputs), torch.cat(totals, dim=1)) if return_aux else torch.cat(outputs)
