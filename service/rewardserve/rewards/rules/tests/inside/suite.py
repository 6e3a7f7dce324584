"""A reference, in any of the forms that public sets use, as one list of tests."""

import ast
import json
import math
import re
import textwrap
from contextlib import suppress
from typing import Any

MAX_TESTS = 10_000
_MAX_UNPACKED = 2**29
_OUR_KEYS = {"tests", "setup", "entry_point", "prompt"}
# Where data sets keep their tests. The first that a row has is taken: MBPP+ has both `test` and `test_list`.
_TEST_KEYS = [["tests"], ["test"], ["test_list"], ["test_cases"], ["input_output"], ["functional"], ["pytest"]]
_TEST_KEYS.append(["public_test_cases", "private_test_cases"])
_SETUP_KEYS = ("setup", "test_imports", "test_setup_code")
_CASE_KEYS = {"input", "output", "testtype", "type", "fn_name", "metadata"}
_PACKED = re.compile(r"eJ[\w+/]{20,}={0,2}")
_DECIMAL = re.compile(r"-?\d+\.(\d+)")
_ROUNDED_DECIMALS = 6


class Unusable(Exception):
    """The reference is at fault."""


class Program:
    """The code runs as a program, from its input to its output."""

    def __init__(self, given: Any, expected: Any) -> None:
        self.input = _text(given)
        self.output = _text(expected)

    def accepts(self, printed: str) -> bool:
        lines, expected = _lines(printed), _lines(self.output)
        return len(lines) == len(expected) and all(map(_same_line, lines, expected))


class Call:
    """The code's function is called with arguments."""

    def __init__(self, arguments: list[Any], accepted: list[Any]) -> None:
        self.arguments = arguments
        self._accepted = accepted

    def accepts(self, result: Any) -> bool:
        return any(_same_value(result, expected) for expected in self._accepted)


Test = str | Program | Call


class Suite:
    def __init__(self, reference: Any) -> None:
        row = _decoded(reference)
        if not isinstance(row, dict):
            row = {}
        unknown = row.keys() - _OUR_KEYS
        if "tests" in row and unknown:
            raise Unusable(f"it has tests, and the unknown field {min(unknown)!r:.40}")
        self.setup = "\n".join(_text(row[key]) for key in _SETUP_KEYS if row.get(key))
        self.starter = _text(row.get("prompt") or row.get("starter_code") or "")
        self.entry_point: str | None = _function_name(row)
        self.tests = self._read(row or reference)
        if not 0 < len(self.tests) <= MAX_TESTS:
            raise Unusable(f"it has {len(self.tests)} tests, and needs from 1 to {MAX_TESTS}")

    def _read(self, value: Any) -> list[Test]:
        value = _decoded(value)
        if isinstance(value, str):
            if value.startswith((" ", "\t")):
                value = textwrap.dedent(value)
            return [value]
        if isinstance(value, list):
            return [test for entry in value for test in self._read(entry)]
        if not isinstance(value, dict):
            raise Unusable("a test is Python, or an input with its output")
        self.entry_point = self.entry_point or _function_name(value)
        if "inputs" in value and "outputs" in value:
            return self._pairs(value["inputs"], value["outputs"])
        if "output" in value and value.keys() <= _CASE_KEYS:
            return [_case(value)]
        for keys in _TEST_KEYS:
            present = [value[key] for key in keys if value.get(key)]
            if present:
                return self._read(present)
        raise Unusable(f"it has none of the fields {', '.join(keys[0] for keys in _TEST_KEYS)}, or inputs and outputs")

    def _pairs(self, inputs: Any, outputs: Any) -> list[Test]:
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise Unusable("its inputs and outputs are not two lists of one length")
        if not self.entry_point:
            return list(map(Program, inputs, outputs))
        # In APPS and TACO, some problems have each result inside a list of one.
        wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
        return [_call(given, expected, wrapped) for given, expected in zip(inputs, outputs, strict=True)]


def _case(case: dict[str, Any]) -> Program | Call:
    """One input with its output."""
    wrapped = case.get("type") == "function_call"
    is_call = wrapped or case.get("testtype") == "functional"
    if is_call or (case.get("fn_name") and case.get("testtype") != "stdin"):
        return _call(case.get("input"), case["output"], wrapped)
    return Program(case.get("input", ""), case["output"])


def _call(given: Any, expected: Any, wrapped: bool) -> Call:
    """`wrapped` says that the expected result may stand inside a list."""
    if isinstance(given, list):
        accepted = [expected]
        if wrapped and isinstance(expected, list):
            accepted += expected[:1]
        return Call(list(map(_with_integer_keys, given)), accepted)
    try:  # LiveCodeBench has one argument a line.
        return Call([json.loads(line) for line in given.splitlines() if line.strip()], [json.loads(expected)])
    except (ValueError, TypeError, AttributeError):
        raise Unusable("a function's input is a list of arguments, or their JSON, one a line") from None


def _with_integer_keys(argument: Any) -> Any:
    """JSON has made strings of them."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", key) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _function_name(row: dict[str, Any]) -> str | None:
    metadata = _decoded(row.get("metadata"))
    name = row.get("entry_point") or row.get("fn_name")
    if not name and isinstance(metadata, dict):
        name = metadata.get("func_name")
    if not name:
        return None
    return str(name).rpartition(".")[2]  # LeetCode's sets have Solution().name.


def _decoded(value: Any) -> Any:
    """What a CSV cell, or a column of strings, holds. No test is a bare literal, so none is mistaken for one."""
    if not isinstance(value, str):
        return value
    if _PACKED.fullmatch(value):
        return _decoded(_unpacked(value))
    if value.lstrip()[:1] in ("[", "{", '"'):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError):
                return _decoded(read(value.strip()))
    return value


def _unpacked(text: str) -> str:
    """LiveCodeBench's private tests are a pickled string, compressed. The pickle is read, and never run."""
    import base64
    import pickletools
    import zlib

    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_UNPACKED)
        return next(argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str))
    except (ValueError, zlib.error, StopIteration):
        raise Unusable(f"its packed tests are damaged, or over {_MAX_UNPACKED >> 20} MiB") from None


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    if value is None or isinstance(value, dict):
        raise Unusable("an input, an output or a setup is text, or a list of lines")
    return str(value)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _same_line(printed: str, expected: str) -> bool:
    if printed == expected or "." not in expected:
        return printed == expected
    words, expected_words = printed.split(" "), expected.split(" ")
    return len(words) == len(expected_words) and all(map(_same_word, words, expected_words))


def _same_word(printed: str, expected: str) -> bool:
    """0.5 is 0.500000. Six decimals or more are a rounded result, which contests check to one part in a million."""
    decimals = _DECIMAL.fullmatch(expected)
    if not decimals or not re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", printed):
        return printed == expected
    places = len(decimals[1])
    if places < _ROUNDED_DECIMALS:
        return _without_zeros(printed) == _without_zeros(expected)
    return math.isclose(float(printed), float(expected), rel_tol=1e-6, abs_tol=0.5 * 10.0**-places)


def _without_zeros(number: str) -> str:
    if "." not in number or "e" in number:
        return number
    return number.rstrip("0").rstrip(".")


def _same_value(result: Any, expected: Any) -> bool:
    """As far as JSON could tell them apart."""
    if isinstance(expected, list):
        return (
            isinstance(result, list | tuple)
            and len(result) == len(expected)
            and all(map(_same_value, result, expected))
        )
    if isinstance(expected, dict) and isinstance(result, dict):
        entries = {str(key): value for key, value in result.items()}
        return entries.keys() == expected.keys() and all(_same_value(entries[key], expected[key]) for key in entries)
    if isinstance(expected, float) and type(result) in (int, float) and abs(result) < 1e308:
        return math.isclose(result, expected, rel_tol=1e-6)
    return type(result).__name__ != "ndarray" and bool(result == expected)
