"""The texts that start-up checks run on."""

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
