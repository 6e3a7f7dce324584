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
PROBES = [Sample(prompt, completion) for prompt, completions in _GROUPS.items() for completion in completions]


def long_probes() -> list[list[Sample]]:
    """Groups of four rollouts, of up to a thousand tokens each. Each group carries the last one's rollouts on."""
    prompt, chance = "Keep the shop's accounts for the year, step by step.", random.Random(0)
    rollouts = [[_step(chance) for _ in range(36)] for _ in range(4)]
    return [[Sample(prompt, "\n\n".join(steps[:count])) for steps in rollouts] for count in range(22, 37, 2)]


def _step(chance: random.Random) -> str:
    who, goods = chance.choice(["Ana", "the baker", "a farmer"]), chance.choice(["eggs", "loaves", "pens", "tickets"])
    count, price = chance.randrange(2, 60), chance.randrange(2, 20)
    total = count * price + chance.choice([0, 0, 0, 10])
    return chance.choice(
        [
            f"Next, {who} buys {count} {goods} at {price} dollars, which makes {count} * {price} = {total} dollars.",
            f"Wait, let me check the {goods} again. If {who} paid {total} for {count}, each cost about {price}.",
            f"We still owe {who} for {goods}: ${total}$ in all, so that goes on line {count}.",
            chance.choice(PROBES).answer,
        ]
    )
