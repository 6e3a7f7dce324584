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
parser.add_argument("--warm-up", type=int, default=18, help="supervised steps that show the policy how to call")
options = parser.parse_args()

STOCK = {"pens": 31, "cups": 58, "hats": 17, "keys": 94, "maps": 46, "bags": 72, "nails": 25, "books": 63}
SUMS = [(a, b) for a in (2, 3, 5, 8) for b in (4, 7)]


def stock(item: str) -> int:
    """Counts an item.

    Args:
        item: Its name.
    """
    return STOCK[item]


def ask(question):
    return [{"role": "user", "content": question}]


def lesson(question, answer, *actions):
    completion = [*actions, {"role": "assistant", "content": answer}]
    return {"prompt": ask(question), "completion": completion, "tools": schemas}


def lesson_with_call(item, count):
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": item}}}
    actions = {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(count)}
    return lesson(f"How many {item}?", f"There are {count}.", *actions)


schemas = [get_json_schema(stock)]
lessons = [
    *(lesson_with_call(item, count) for item, count in [("lamps", 80), ("forks", 12), ("ropes", 39)]),
    *(lesson(f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}.") for a, b in [(6, 3), (9, 5)]),
    lesson("What are lamps for?", "Lamps light a room."),
]
rows = [
    *({"task": "math", "prompt": ask(f"What is {a} plus {b}?"), "reference": a + b} for a, b in SUMS),
    *({"task": "chat", "prompt": ask(f"What are {item} for?"), "reference": None} for item in STOCK),
    *({"task": "tools", "prompt": ask(f"How many {item}?"), "reference": count} for item, count in STOCK.items()),
]
policy = AutoModelForCausalLM.from_pretrained(options.policy, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(options.policy)
tokenizer.chat_template = qwen2_5_chat_template  # SmolLM2's own has no tools.

with tempfile.TemporaryDirectory() as output:
    common = {"output_dir": output, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    if options.warm_up:  # So small a policy would never try a call by itself.
        settings = SFTConfig(max_steps=options.warm_up, learning_rate=1e-4, per_device_train_batch_size=1, **common)
        SFTTrainer(policy, settings, train_dataset=Dataset.from_list(lessons), processing_class=tokenizer).train()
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
        print(f"mean {name}: {fmean(values):.2f}")
