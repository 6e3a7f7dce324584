"""The texts that start-up checks run on."""

import random

from rewardserve.data.sample import Sample

_GROUPS = {
    "A baker sells 12 loaves a day for 3 dollars each. What does she earn in a week?": [
        "She earns 12 * 3 = 36 dollars a day.\n\nIn a week that is 36 * 7 = 252 dollars.",
        "She earns 12 + 3 = 15 dollars a day.\n\nSo the answer is 105.",
        "Nobody knows.",
    ],
    "Write a Python function that reverses a list.": [
        "```python\ndef reverse(items):\n    return items[::-1]\n```\n\nIt leaves the list as it was.",
        "Use `sorted(items)`, which puts them in order",
        "I'm sorry, but I can't help with that.",
    ],
    "Why is the sky blue?": [
        "Air scatters short wavelengths far more than long ones, so blue light reaches us from every side.",
        "Because it reflects the sea! Isn't that wonderful?",
        "**Three reasons:**\n\n1. Sunlight\n2. Air\n3. Your eyes",
    ],
    "My neighbour's dog barks all night. What should I do?": [
        "Talk to your neighbour first, calmly. They may not know. If that fails, keep a log and call the council.",
        "Bark back, louder.",
        "Comment dit-on « chien » ? 狗 means dog.",
    ],
}
PROBES = [
    Sample(prompt, completion, reference=completions[0])
    for prompt, completions in _GROUPS.items()
    for completion in completions
]


def rollout_probes(rollouts: int, steps: range) -> list[list[Sample]]:
    """Groups of completions that are much alike, as one policy's are. A step is about 25 tokens.

    There is a group for each number of `steps`. It carries the last group's completions on, and so costs little.
    """
    prompt = "Keep the shop's accounts, step by step. What is the last sum?"
    chance = random.Random(rollouts)
    solutions = []
    for _ in range(rollouts):
        solutions.append([_step(chance) for _ in range(steps.stop)])
    groups = []
    for count in steps:
        groups.append([Sample(prompt, "\n\n".join(solution[:count]), reference="252") for solution in solutions])
    return groups


def _step(chance: random.Random) -> str:
    who = chance.choice(["Ana", "the baker", "a farmer"])
    goods = chance.choice(["eggs", "loaves", "pens", "tickets"])
    count = chance.randrange(2, 60)
    price = chance.randrange(2, 20)
    total = count * price + chance.choice([0, 0, 0, 10])
    return chance.choice(
        [
            f"Next, {who} buys {count} {goods} at {price} dollars, which makes {count} * {price} = {total} dollars.",
            f"If {who} paid {total} dollars for {count} {goods}, each one cost {total} / {count} = {price} dollars.",
            f"We owe {who} {price} dollars for each of {count} {goods}, so the sum is {total} dollars.",
        ]
    )
