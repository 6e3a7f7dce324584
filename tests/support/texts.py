"""Texts that share prefixes in several ways, and the real model that some tests download."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "What is two plus two? Think of the quick brown fox."
COMPLETIONS = [
    "Two plus two is four.\n\nSo the answer is 4.",
    "Two plus two is five.\n\nThe dog sleeps on.\n\n答案是五。",
    "Two plus two is four.",
    "Two plus two is four.",
    "4",
]
