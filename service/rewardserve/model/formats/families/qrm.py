"""QRM: as ArmoRM, but an objective's value is the mean of its quantiles, and the gate has batch norms."""

from torch import Tensor, nn

from rewardserve.errors import SetupError
from rewardserve.model.files import Folder
from rewardserve.model.formats.families import Family
from rewardserve.model.formats.families._gated import GatedHead, SoftmaxGate, objective_names
from rewardserve.model.heads import linear, saved, with_activation

_GEMMA = "Gemma2ForQuantileSequenceClassification"
_QUANTILES = 19
_NORM_EPSILON = 1e-5


def _values(folder: Folder) -> Tensor:
    """[objectives, hidden]. The mean and the first release's transform are linear, so they go into the weight."""
    weight = saved(folder, "regression_layer.weight")
    quantiles = folder.settings.get("num_quantiles", _QUANTILES)
    if len(weight) % quantiles:
        raise SetupError(f"{folder.source} has {len(weight)} outputs, which is not {quantiles} for each objective")
    means: Tensor = weight.float().unflatten(0, (-1, quantiles)).mean(1)
    transform = folder.tensor("reward_transform_matrix")
    if transform is None:
        return means
    return transform.float().T @ means


def _gate(folder: Folder) -> nn.Module:
    """Each hidden layer is a product, a ReLU and a norm. Later releases number a dropout between them."""
    has_dropout = folder.tensor("gating.layers.3.weight") is None
    hidden = folder.settings.get("gating_n_hidden", 3)
    stride = 4 if has_dropout else 3
    norms = [stride * n + 2 for n in range(hidden)]
    after_norms = [stride * n for n in range(1, hidden)] + [norms[-1] + 1]
    layers = [linear(saved(folder, "gating.layers.0.weight"))]
    for norm, layer in zip(norms, after_norms, strict=True):
        layers.append(_with_norm_before(folder, f"gating.layers.{layer}", f"gating.layers.{norm}"))
    return SoftmaxGate(folder, with_activation(layers, nn.ReLU()), _temperature(folder, has_dropout))


def _with_norm_before(folder: Folder, layer: str, norm: str) -> nn.Linear:
    """Outside training, a batch norm only scales and shifts."""
    parts = "weight", "bias", "running_mean", "running_var"
    gain, offset, mean, variance = (saved(folder, f"{norm}.{part}").float() for part in parts)
    scale = gain / (variance + _NORM_EPSILON).sqrt()
    weight = saved(folder, f"{layer}.weight").float()
    bias = folder.tensor(f"{layer}.bias")
    shift = weight @ (offset - mean * scale)
    if bias is not None:
        shift = shift + bias
    return linear(weight * scale, shift)


def _temperature(folder: Folder, has_dropout: bool) -> float:
    """The default lies in each release's code."""
    if "gating_temperature" in folder.settings:
        return float(folder.settings["gating_temperature"])
    if folder.architecture == _GEMMA:
        return 1
    if has_dropout:
        raise SetupError(f"{folder.source} does not give gating_temperature; copy it from its code to its config.json")
    return 10


FAMILY = Family(
    recognises=lambda folder: (
        folder.architecture == _GEMMA
        or (folder.architecture.startswith("LlamaForRewardModelWithGating") and "num_quantiles" in folder.settings)
    ),
    recipe={"kind": "bt", "rendering": "chat"},
    read=lambda folder: {"objectives": objective_names(len(_values(folder)))},
    head=lambda folder: GatedHead(linear(_values(folder)), _gate(folder)),
    knows_code=True,
)
