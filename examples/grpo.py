"""TRL's GRPOTrainer on math, chat and tool use, with all its rewards from one server. It runs on a CPU.

pip install trl
rewardserve serve --config examples/grpo.toml
python examples/grpo.py
"""

import argparse
import tempfile
from statistics import fmean

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.chat_template_utils import qwen2_5_chat_template

from rewardserve.client.trl import AsyncRewardFunction

parser = argparse.ArgumentParser()
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--policy", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--warm-up", type=int, default=10, help="supervised steps that show the policy how to call")
options = parser.parse_args()

STOCK = {"pens": 31, "cups": 58, "hats": 17, "keys": 94, "maps": 46, "bags": 72, "nails": 25, "books": 63}
LESSONS = {"lamps": 80, "forks": 12, "ropes": 39, "coins": 7, "boxes": 54}
SUMS = [(a, b) for a in (2, 3, 5, 8) for b in (4, 7)]


def stock(item: str) -> int:
    """Counts an item.

    Args:
        item: Its name.
    """
    return STOCK[item]


def ask(question):
    return [{"role": "user", "content": question}]


def lesson(item, count):
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
    turns = [("assistant", "", [call]), ("tool", str(count), []), ("assistant", f"There are {count}.", [])]
    completion = [{"role": role, "content": text, "tool_calls": calls} for role, text, calls in turns]
    return {"prompt": ask(f"How many {item}?"), "completion": completion, "tools": schemas}


rows = [
    *({"task": "math", "prompt": ask(f"What is {a} plus {b}?"), "reference": a + b} for a, b in SUMS),
    *({"task": "chat", "prompt": ask(f"What are {item} for?"), "reference": None} for item in STOCK),
    *({"task": "tools", "prompt": ask(f"How many {item}?"), "reference": count} for item, count in STOCK.items()),
]
schemas = [get_json_schema(stock)]
policy, tokenizer = (
    AutoModelForCausalLM.from_pretrained(options.policy, dtype="float32"),
    AutoTokenizer.from_pretrained(options.policy),
)
tokenizer.chat_template = qwen2_5_chat_template  # SmolLM2's own has no tools.

with tempfile.TemporaryDirectory() as output:
    common = {"output_dir": output, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    if options.warm_up:  # So small a policy would never try a call by itself.
        lessons = Dataset.from_list([lesson(item, count) for item, count in LESSONS.items()])
        settings = SFTConfig(max_steps=options.warm_up, learning_rate=1e-4, per_device_train_batch_size=1, **common)
        SFTTrainer(policy, settings, train_dataset=lessons, processing_class=tokenizer).train()
    settings = GRPOConfig(
        max_steps=options.steps,
        learning_rate=1e-5,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=80,
        logging_steps=1,
        **common,
    )
    reward, data = AsyncRewardFunction(options.url, model="total", tools=schemas), Dataset.from_list(rows)
    tokenizer.padding_side = "left"
    trainer = GRPOTrainer(policy, reward, settings, data, processing_class=tokenizer, tools=[stock])
    trainer.train()

log = trainer.state.log_history
for name in ("reward", *(f"rewards/total/parts/{task}" for task in ("math", "chat", "tools")), "tools/call_frequency"):
    if values := [entry[name] for entry in log if name in entry]:
        half = (len(values) + 1) // 2
        print(f"{name}: {fmean(values[:half]):.2f} in the first half, {fmean(values[-half:]):.2f} in the second")
