"""The real chat templates that TRL ships, each on a tiny tokenizer."""

import copy
import re
from functools import cache
from importlib.metadata import distribution

from tests.support import tiny

_FOLDER = distribution("trl").locate_file("trl/chat_templates")
# TRL's own variants for training, and those of vision models, which take no plain string as a turn's content.
_LEFT_OUT = re.compile("_training|^(idefics|llava|smolvlm)")
NAMES = sorted(file.stem for file in _FOLDER.glob("*.jinja") if not _LEFT_OUT.search(file.stem))

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
CLOCK = {
    "type": "function",
    "function": {"name": "get_time", "description": "Tells it.", "parameters": {"type": "object", "properties": {}}},
}

_base = cache(tiny.byte_tokenizer)


def template(name):
    return (_FOLDER / f"{name}.jinja").read_text("utf-8")


def tokenizer_with(name):
    tokenizer = copy.copy(_base())
    tokenizer.chat_template = template(name)
    return tokenizer


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(city, number=1):
    function = {"name": "get_weather", "arguments": {"city": city}}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(text, number=1):
    return turn("tool", text, name="get_weather", tool_call_id=f"abcdefgh{number}")
