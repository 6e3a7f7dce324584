"""Several devices on one CPU, named cpu:1, cpu:2 and so on. As with GPUs, their tensors cannot be mixed."""

from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_HOST = torch.device("cpu")


class Devices(TorchFunctionMode):
    """torch drops a CPU's number, so it is kept here for each tensor's memory."""

    def __init__(self):
        super().__init__()
        self._homes = WeakKeyDictionary()

    def thread(self):
        return ThreadPoolExecutor(1, initializer=self.__enter__)

    def home_of(self, *values):
        """The one device of all the tensors among them."""
        with torch._C.DisableTorchFunction():
            tensors = [each for each in tree_leaves(values) if isinstance(each, Tensor)]
            tensors = [each for each in tensors if each.ndim] or tensors[:1]
            homes = {self._homes.get(each.untyped_storage(), _HOST) for each in tensors}
        assert len(homes) <= 1, f"expected one device, and found {homes}"
        return next(iter(homes), _HOST)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if func == Tensor.device.__get__:
            return self.home_of(args[0])
        result, named = func(*args, **kwargs), kwargs.get("device")
        if name in ("__get__", "__set__", "copy_", "_has_compatible_shallow_copy_type") or "parse" in name:
            return result
        if name in ("to", "cpu"):
            home = named or _HOST if name == "cpu" else self._destination(*args[1:], named) or self.home_of(args[0])
            result = result.clone() if home != self.home_of(args[0]) else result
        elif name == "__getitem__" and self.home_of(args[1]) == _HOST:
            home = self.home_of(args[0])
        else:
            home = torch.device(named) if named else self.home_of(args, kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._homes[tensor.untyped_storage()] = home
        return result

    def _destination(self, *arguments):
        place = next((each for each in arguments if isinstance(each, Tensor | torch.device | str)), None)
        return self.home_of(place) if isinstance(place, Tensor) else place and torch.device(place)


def divide(model):
    """As transformers does with a device map: a device for each layer, and accelerate's hooks between them."""
    names = [f"model.layers.{n}" for n in range(len(model.model.layers))]
    places = {name: torch.device("cpu", n + 1) for n, name in enumerate(names)}
    for name, _ in [*model.model.named_children()]:
        if name != "layers":
            places[f"model.{name}"] = places[names[-1 if name in ("norm", "rotary_emb") else 0]]
    places["score"] = places[names[-1]]
    for name, device in places.items():
        model.get_submodule(name).to(device)
    model.hf_device_map = places
    execution = {"": places[names[0]], **places}
    attach_align_device_hook_on_blocks(
        model, execution, offload=dict.fromkeys(places, False), skip_keys=model._skip_keys_device_placement
    )
    return model
