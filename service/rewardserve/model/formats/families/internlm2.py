"""InternLM2's reward models. The backbone is a Llama with other names, and its queries, keys and values in one."""

import re
from functools import cached_property
from typing import Any

from tokenizers import AddedToken
from torch import Tensor
from transformers import LlamaConfig, LlamaModel, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from rewardserve.errors import SetupError
from rewardserve.model.files import Folder, Report, read_tensors
from rewardserve.model.formats.families import Family

_SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_OTHERS = ["num_key_value_heads", "hidden_act", "max_position_embeddings", "rms_norm_eps", "rope_theta"]
_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
}
_OWN_NAME = re.compile("|".join(map(re.escape, _NAMES)))
_IN_THE_NAME = {"internlm2": "internlm.*reward", "polar": "polar"}


class AsLlama(Folder):
    @cached_property
    def config(self) -> PreTrainedConfig:
        # Dynamic scaling starts only past max_position_embeddings, which no input reaches.
        if (self.settings.get("rope_scaling") or {}).get("type", "dynamic") != "dynamic":
            raise SetupError(f"{self.source} has a rope_scaling that is not known here")
        same = {name: self.settings[name] for name in _SIZES + _OTHERS if name in self.settings}
        return LlamaConfig(**same, attention_bias=self.settings.get("bias", True))

    @cached_property
    def tokenizer(self) -> TokenizersBackend:
        """The reward token is an unused piece of the vocabulary, which tokenizer.json may not keep whole."""
        tokenizer = super().tokenizer
        token_id = self.settings.get("reward_token_id")
        token = None
        if isinstance(token_id, int):
            token = tokenizer.backend_tokenizer.id_to_token(token_id)
        if token is None:
            raise SetupError(f"{self.source} has no reward_token_id that its tokenizer knows")
        if token not in tokenizer.get_added_vocab():
            tokenizer.backend_tokenizer.add_special_tokens([AddedToken(token, normalized=False)])
        return tokenizer

    def load_weights(self, model_class: Any, **options: Any) -> tuple[PreTrainedModel, Report]:
        weights: dict[str, Tensor] = {}
        for file in self.weight_files:
            for name, tensor in read_tensors(file).items():
                weights |= self._converted(name.removeprefix("model."), tensor)
        loader: Any = LlamaModel
        model, report = loader.from_pretrained(None, config=self.config, state_dict=weights, **options)
        return model, report

    def _converted(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if "wqkv" not in name:
            llama_name = _OWN_NAME.sub(lambda match: _NAMES[match[0]], name)
            return {llama_name: tensor}
        # For each key head: its queries, then the key, then the value.
        groups = tensor.unflatten(0, (self.config.num_key_value_heads, -1, self.config.head_dim))
        parts = {"q": groups[:, :-2], "k": groups[:, -2:-1], "v": groups[:, -1:]}
        return {name.replace("attention.wqkv", f"self_attn.{n}_proj"): part.flatten(0, 2) for n, part in parts.items()}


def reward_token(folder: Folder) -> str:
    return str(folder.tokenizer.convert_ids_to_tokens(folder.settings["reward_token_id"]))


def family_by_name(folder: Folder) -> str | None:
    """POLAR has the same class, head and reward token, and reads another input."""
    if folder.architecture != "InternLM2ForRewardModel":
        return None
    fitting = [family for family, pattern in _IN_THE_NAME.items() if re.search(pattern, folder.name)]
    if len(fitting) != 1:
        raise SetupError(
            f"{folder.source} may be InternLM2-Reward or POLAR, and its name does not tell which; state "
            "--family internlm2 or --family polar"
        )
    return fitting[0]


FAMILY = Family(
    recognises=lambda folder: family_by_name(folder) == "internlm2",
    recipe={"kind": "bt", "head": ["v_head"], "rendering": "chat"},
    read=lambda folder: {"ending": reward_token(folder)},
    adapt=lambda folder: AsLlama(folder.source, folder.revision),
    knows_code=True,
)
