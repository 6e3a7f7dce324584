"""Tiny random checkpoints, in the files that transformers itself writes."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedTokenizerFast,
)

from tests.support.plain import classifier

CORPUS = [
    "What is two plus two? Two plus two is four. So the answer is 4.\n\nThe answer is not five.",
    "The quick brown fox jumps over the lazy dog, and the dog sleeps on.\n\n\nuser assistant system",
] * 4

_ASKING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + _ASKING
# Like Llama 3: a BOS, a date, trimmed turns, and no newline after the last.
TRIMMING = (
    "{{ bos_token }}{{ strftime_now('%d %b %Y') if dated }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
)
# Like Qwen3: the last reply's reasoning is re-spaced, and any other is dropped.
THINKING = """
{%- if tools %}{{ '<|im_start|>system\\n' + (tools | tojson) + (note or '') + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
  {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' and loop.last %}
    {%- set thought = parts[0].split('<think>')[-1] if parts | length > 1 else '' %}
    {{- '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- parts[-1].lstrip('\\n') if m.role == 'assistant' else m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<tool_call>' + (call | tojson) + '</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}"""

_GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS["shared_expert_intermediate_size"] = 16
_SHARPENING = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_SHARPENING["llama_4_scaling_beta"] = 0.3
# Global layers have other heads, the last layers reuse keys and values, and each layer has embeddings of its own.
_GEMMA4 = {
    "num_hidden_layers": 4,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 400,
    "hidden_size_per_layer_input": 8,
    "initializer_range": 0.1,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
PACKED = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED | _MIXED | {"use_sliding_window": True, "head_dim": 16},
    "mistral": _GROUPED | {"sliding_window": 7},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 5},
    "gemma3_text": _GROUPED | _MIXED | {"query_pre_attn_scalar": 5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    # Phi-4-mini turns only some of a head's channels.
    "phi3": _GROUPED | {"sliding_window": 7, "partial_rotary_factor": 0.75},
    "smollm3": _GROUPED | _MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0, 1]},
    "ministral3": _GROUPED | {"rope_parameters": _SHARPENING},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | _MIXED,
    "qwen3_moe": _GROUPED | _EXPERTS | {"norm_topk_prob": True},
    "gpt_oss": _GROUPED | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma4_text": _GROUPED | _GEMMA4,
    "qwen3_5_text": _GROUPED | _HYBRID,
    "qwen3_next": _GROUPED | _HYBRID | _EXPERTS,
}
STOCK_LAYERS = ["gemma4_text", "gpt2", "gpt_oss", "qwen3_5_text", "qwen3_moe", "qwen3_next"]
FUSED = [name for name in PACKED if name not in STOCK_LAYERS]
# Their layers are those of an architecture above.
AKIN = {
    "qwen3_5_moe_text": _GROUPED | _HYBRID | _EXPERTS,
    "gemma4_unified_text": _GROUPED | _GEMMA4,
    "xlm-roberta": {"intermediate_size": 48},
}
UNPADDED = {
    "bert": {"intermediate_size": 48},
    "roberta": {"intermediate_size": 48},
    "modernbert": {"intermediate_size": 48, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 3},
}
PADDED = {
    "gpt_neox": {"intermediate_size": 48},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention", "conv"]},
    "deberta-v2": {"intermediate_size": 48, "pooler_hidden_size": 32},
}
_SETTINGS = PACKED | AKIN | UNPADDED | PADDED
CLASSES = {
    "sequence": AutoModelForSequenceClassification,
    "token": AutoModelForTokenClassification,
    "causal": AutoModelForCausalLM,
}


def byte_tokenizer(template=CHATML, pad="<pad>", adds_bos=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "<|im_start|>", "<|im_end|>", "<extra_0>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=340, special_tokens=special, initial_alphabet=alphabet)
    )
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", pad_token=pad, chat_template=template
    )


def pair_tokenizer():
    tokenizer = byte_tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <|im_end|>",
        pair="<s> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<s>", 1), ("<|im_end|>", 3)],
    )
    return tokenizer


def tool_use(city, result="Sunny", answer="Fine"):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": answer},
    ]


def save(path, architecture="llama", head="sequence", labels=1, tokenizer=None, seed=0, bfloat16=False, **changes):
    """With `bfloat16`, its weights have no more digits than that type, as those of real checkpoints."""
    tokenizer = tokenizer or byte_tokenizer()
    settings = {
        "vocab_size": 400,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,  # Large enough for attention to matter.
        "num_labels": labels,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = AutoConfig.for_model(architecture, **settings | copy.deepcopy(_SETTINGS.get(architecture, {})) | changes)
    torch.manual_seed(seed)
    model = classifier(config)._from_config(config) if head == "sequence" else CLASSES[head].from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # A state would otherwise fade within a few tokens.
                weight -= 6
            if weight.ndim == 1:  # Biases and norms start as zeros and ones, which would hide their loss.
                weight += 0.1 * torch.randn_like(weight)
            if bfloat16:
                weight.copy_(weight.bfloat16())
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def save_scripted(path, *script, template=CHATML):
    """A language model that replies in the same way to anything.

    Each entry is a text, which becomes one token, or the chances of several, of which the first is the likeliest.
    """
    steps = [step if isinstance(step, dict) else {step: 1} for step in (*script, "<|im_end|>")]
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(["Yes", "No", *(text for step in steps for text in step)])
    model = AutoModelForCausalLM.from_pretrained(
        save(path, head="causal", tokenizer=tokenizer, max_position_embeddings=4096)
    )
    states = torch.eye(model.config.hidden_size)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight[:] = states[0]
        model.lm_head.weight.fill_(-30)
        for state, step in enumerate(steps):
            ids = tokenizer.convert_tokens_to_ids(list(step))
            model.lm_head.weight[ids, state] = torch.tensor(list(step.values())).log()
            model.model.embed_tokens.weight[ids[0]] = states[(state + 1) % len(steps)]
        model.lm_head.weight /= len(states) ** 0.5  # The final norm has stretched the state by so much.
    model.save_pretrained(path)
    return str(path)
