"""One preference, in each shape that data sets give it."""

from tests.support.plain import chat

BEFORE = chat("Hello", "Hi")
ASKED = [*BEFORE, {"role": "user", "content": "q"}]
MARKED = "Hello\n<extra_id_1>Assistant\nHi\n<extra_id_1>User\nq"
SYSTEM = [{"role": "system", "content": "Be brief."}]
PAIR = {"chosen": "good", "rejected": "bad"}
LATER = chat("More", "No")


def typed(messages):
    parts = ([{"type": "text", "text": each["content"], "image": None, "mimeType": None}] for each in messages)
    return [{"role": each["role"], "content": own, "num_tokens": 3} for each, own in zip(messages, parts, strict=True)]


def shared(messages):
    return [
        {"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]} for each in messages
    ]


SHAPES = {
    "alpaca": (ASKED, [{"instruction": "q", "input": "", "history": [["Hello", "Hi"]], **PAIR}]),
    "history as messages": (SYSTEM + ASKED, [{"prompt": "q", "history": BEFORE, "system": "Be brief.", **PAIR}]),
    "orca": (SYSTEM + ASKED[2:], [{"question": "q", "system_prompt": "Be brief.", **PAIR}]),
    "system twice": (SYSTEM + ASKED, [{"prompt": SYSTEM + ASKED, "system": "Be brief.", **PAIR}]),
    "prompt twice": (ASKED, [{"prompt": ASKED, "chosen": chat(ASKED, "good"), "rejected": chat(ASKED, "bad")}]),
    "sharegpt": (
        ASKED,
        [{"conversations": shared(ASKED), **{k: {"from": "gpt", "value": v} for k, v in PAIR.items()}}],
    ),
    "arena": (
        ASKED,
        [
            {"conversation_a": typed(chat(ASKED, a)), "conversation_b": typed(chat(ASKED, b)), "winner": winner}
            for a, b, winner in [("bad", "good", "model_b"), ("x", "y", "tie (bothbad)"), ("x", "y", "both_bad")]
        ],
    ),
    "mt-bench": (
        "q",
        [
            {
                "conversation_a": chat("q", "good") + LATER,
                "conversation_b": chat("q", "bad") + LATER,
                "winner": "model_a",
                "turn": 1,
            }
        ],
    ),
    "helpsteer2": (
        ASKED,
        [{"prompt": MARKED, "response": x, "helpfulness": n, "verbosity": 4 - n} for x, n in [("bad", 0), ("good", 3)]],
    ),
    "helpsteer2's pairs": (
        ASKED,
        [{"prompt": MARKED, "response_1": "good", "response_2": "bad", "preference_strength": -2}],
    ),
    "helpsteer3": (
        ASKED,
        [{"context": ASKED, "response1": "bad", "response2": "good", "overall_preference": n} for n in (1, 0)],
    ),
    "shp": ("q", [{"history": "q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0, "score_A": 9}]),
    "judgebench": ("q", [{"question": "q", "response_A": "bad", "response_B": "good", "label": "B>A", "source": "x"}]),
    "thumbs": (
        ASKED,
        [
            {"messages": chat(asked, said), "label": label}
            for asked, said, label in [(ASKED, "bad", False), ("other", "x", True), (ASKED, "good", True)]
        ],
    ),
    "graded": (
        "q",
        [
            {"prompt": asked, "completion": said, "label": label, "score": -label}
            for asked, said, label in [("q", "good", True), ("other", "x", False), ("q", "bad", False)]
        ],
    ),
    "rated": ("q", [{"question": "q", "answer": x, "rating": n} for x, n in [("bad", -1.5), ("x", None), ("good", 0)]]),
}
