"""The reference: plain transformers on one input at a time. Nothing here comes from the product."""

import torch
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModelForTokenClassification,
    AutoTokenizer,
)
from transformers.modeling_layers import GenericForSequenceClassification


def classifier(config):
    """transformers' sequence classifier, or where it has none, its generic one around the bare model."""
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    bases = GenericForSequenceClassification, MODEL_MAPPING[type(config)].__base__
    return type("BareForSequenceClassification", bases, {"config_class": type(config)})


def has_token_classifier(config):
    return type(config) in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING


def chat(prompt, completion):
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return turns + ([{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion)


class Plain:
    def __init__(self, path, per_token=False, dtype=torch.float32):
        config = AutoConfig.from_pretrained(path)
        self.by_hand = per_token and not has_token_classifier(config)
        loader = AutoModelForTokenClassification if per_token and not self.by_hand else classifier(config)
        self.model = loader.from_pretrained(path, attn_implementation="eager", dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(path)

    @torch.no_grad()
    def logits(self, ids):
        if self.by_hand:
            return self.model.score(self.model.model(torch.tensor([list(ids)])).last_hidden_state[0])
        return self.model(torch.tensor([list(ids)])).logits[0]

    def encode(self, text):
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def chat_text(self, prompt, completion, **options):
        return self.tokenizer.apply_chat_template(chat(prompt, completion), tokenize=False, **options)

    def score(self, prompt, completion):
        return self.logits(self.encode(self.chat_text(prompt, completion))).item()

    @torch.no_grad()
    def pair_score(self, prompt, completion):
        return self.model(**self.tokenizer([prompt], [completion], return_tensors="pt")).logits.item()

    def token_probs(self, prompt, completion):
        """For a ChatML template: the completion's tokens and <|im_end|>, but not the newline after it."""
        text = self.chat_text(prompt, completion)
        start = len(self.encode(text.removesuffix(completion + "<|im_end|>\n")))
        return self.logits(self.encode(text))[start:-1, 0].sigmoid().tolist()

    def step_probs(self, prompt, steps, marker="\n", in_chat=False):
        """TRL's PRM format, or the same steps as the start of a ChatML reply."""
        if in_chat:
            ids = self.encode(self.chat_text(prompt, "").removesuffix("<|im_end|>\n"))
        else:
            ids = [self.tokenizer.bos_token_id, *self.encode(prompt)]
        ends = []
        for step in steps:
            ids += self.encode(step) + self.encode(marker)
            ends.append(len(ids) - 1)
        return self.logits(ids)[ends].softmax(-1)
