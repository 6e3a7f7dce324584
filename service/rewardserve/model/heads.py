"""Heads: making one from saved weights, and running those on one backbone as one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rewardserve.errors import SetupError
from rewardserve.model.files import Folder
from rewardserve.model.next_token import SHARED_COLUMNS, label_tokens

_ROWS_AT_ONCE = 128


class Heads:
    nbytes = 0
    """Their memory, where that counts beside the backbone's."""
    writes = False
    """Whether they are read only at an input's end, and give the token that follows."""

    def __init__(self, heads: Sequence[tuple[nn.Module, int]], device: torch.device) -> None:
        """Takes each float32 head with the number of its outputs."""
        self._modules = [module.to(device) for module, _ in heads]
        self.device = device
        edges = list(accumulate((width for _, width in heads), initial=0))
        self.width = edges[-1]
        self.columns = [slice(start, end) for start, end in pairwise(edges)]

    def __call__(self, features: Tensor) -> Tensor:
        """[positions, width]: the heads' outputs side by side."""
        features = features.to(self.device, torch.float32)
        return torch.cat([module(features) for module in self._modules], dim=-1)


class JudgeHeads(Heads):
    """A language model's own head, for all the judges that use it. Each gets the columns of a `NextToken`."""

    writes = True

    def __init__(
        self, folder: Folder, model: PreTrainedModel, labels: Sequence[Sequence[str]], device: torch.device
    ) -> None:
        super().__init__([(nn.Identity(), 2 * len(choices) + SHARED_COLUMNS) for choices in labels], device)
        self._vocabulary = token_logits(folder, None, model).requires_grad_(False).to(self.device)
        self.nbytes = sum(weight.nbytes for weight in self._vocabulary.parameters())
        self._labels = []
        for choices in labels:
            first_ids = [ids[0] for ids in label_tokens(folder.tokenizer, choices)]
            self._labels.append(torch.tensor(first_ids, device=self.device))
        self._stops = torch.tensor(folder.stop_ids, device=self.device, dtype=torch.int64)

    def __call__(self, features: Tensor) -> Tensor:
        features = features.to(self.device, torch.float32)
        return torch.cat([self._read(rows) for rows in features.split(_ROWS_AT_ONCE)])

    def _read(self, features: Tensor) -> Tensor:
        logits = self._vocabulary(features)
        top, likeliest = logits.max(-1, keepdim=True)
        log_total = logits.logsumexp(-1, keepdim=True)
        ends = (likeliest == self._stops).any(-1, keepdim=True)
        columns = []
        for ids in self._labels:
            columns += [logits[:, ids], log_total, top, likeliest, ends]
        return torch.cat([column.float() for column in columns], dim=-1)


def linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(_unrounded(weight).shape[-1], len(weight), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach().float().cpu())
    if bias is not None:
        layer.bias = nn.Parameter(bias.float())
    return layer


def saved(folder: Folder, name: str) -> Tensor:
    tensor = folder.tensor(name)
    if tensor is None:
        raise SetupError(f"{folder.source} has no weight named {name}, so its head is missing")
    return _unrounded(tensor)


def _unrounded(weight: Tensor) -> Tensor:
    """A quantizer of transformers' own expands only the layers that it runs."""
    if weight.element_size() == 1:
        raise SetupError(
            "the checkpoint's head is quantized in a form that cannot be read; save it with the head as it was"
        )
    return weight


def saved_layers(folder: Folder, names: Sequence[str], activation: nn.Module | None = None) -> nn.Module:
    """Linear layers, by default with a ReLU between them."""
    layers = [linear(saved(folder, f"{name}.weight"), folder.tensor(f"{name}.bias")) for name in names]
    return with_activation(layers, activation or nn.ReLU())


def with_activation(layers: Sequence[nn.Module], activation: nn.Module) -> nn.Module:
    modules = []
    for layer in layers:
        modules += [layer, activation]
    return nn.Sequential(*modules[:-1])


def token_logits(folder: Folder, tokens: Sequence[str | int] | None, model: PreTrainedModel) -> nn.Module:
    """The rows of a language model's own head that give these tokens' logits, or all of it."""
    config = model.config.get_text_config()
    if any(getattr(config, name, 1) != 1 for name in ("logit_scale", "logits_scaling")):
        raise SetupError(f"{folder.source} scales its logits in a way that is not known here")
    if getattr(model.config, "tie_word_embeddings", False):
        weight: Tensor = model.get_input_embeddings().get_parameter("weight")
    else:
        weight = _own_head(folder)
    if tokens:
        rows = torch.tensor([_token_id(folder, token, len(weight)) for token in tokens])
    else:
        rows = torch.arange(len(weight))
    bias = folder.tensor("lm_head.bias")
    if bias is not None:
        bias = bias[rows]
    layer = linear(weight[rows], bias)
    cap = getattr(config, "final_logit_softcapping", None)
    if cap:
        layer.register_forward_hook(lambda _, __, logits: torch.tanh(logits / cap) * cap)
    return layer


def _own_head(folder: Folder) -> Tensor:
    for name in ("language_model.lm_head.weight", "embed_out.weight"):  # A multimodal model's, and GPT-NeoX's.
        weight = folder.tensor(name)
        if weight is not None:
            return weight
    return saved(folder, "lm_head.weight")


def _token_id(folder: Folder, token: str | int, vocabulary: int) -> int:
    ids = [token] if isinstance(token, int) else folder.tokenizer.encode(token, add_special_tokens=False)
    if len(ids) == 2 and not folder.tokenizer.decode(ids[:1]):
        del ids[0]  # SentencePiece writes the space before a digit as a token of its own.
    if len(ids) != 1 or not 0 <= ids[0] < vocabulary:
        raise SetupError(f"{token!r} is not one token of {folder.source}")
    return ids[0]
