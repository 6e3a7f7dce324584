"""Prompt files that stand in for those of published judges, and have their layout."""

from pathlib import Path

PROMPTS = {
    "compass.txt": "\nGrade it. Ignore \\boxed{}.\n<Question Begin>:\n{prompt}\n<Question End>\n"
    "<Gold Begin>:\n{reference}\n<Gold End>\n<Reply Begin>: \n{completion}\n<Reply End>\n",
    "reranker.txt": "<|im_start|>system\nDoes it fit?<|im_end|>\n<|im_start|>user\n<Instruct>: Find it\n"
    "<Query>: {prompt}\n<Document>: {completion}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    "rm-r1-system.txt": "Compare them. End with <answer>[[A]]</answer> or <answer>[[B]]</answer>.",
    "rm-r1.txt": "[Question]\n{prompt}\n\n[Start of A]\n{a}\n[End of A]\n\n[Start of B]\n{b}\n[End of B]",
}


def save_prompts():
    for name, text in PROMPTS.items():
        Path(name).write_text(text)
