"""Rules, the sandbox, and combinations."""

import json
import socket
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from tests import tiny
from tests.plain import Plain
from tests.servers import metric, serving

OWN = """
import os, time
def longer(completion, metadata):
    if completion == "raise": raise KeyError("boom")
    if completion == "exit": os._exit(0)
    if completion == "sleep": time.sleep(60)
    return float("nan") if completion == "nan" else len(completion) * metadata["times"]
async def asks(prompt, **rest):
    return prompt == "?"
def calls(messages):
    return sum(len(message.get("tool_calls", [])) for message in messages)
"""


@pytest.fixture(scope="module")
def rules(tmp_path_factory, folders):
    (own := tmp_path_factory.mktemp("rules") / "own.py").write_text(OWN)
    rewards = {
        "math": {"type": "math", "timeout": 1, "workers": 2},
        "exact": {"type": "exact", "pattern": r"Answer: (\w+)", "ignore_case": True},
        "think": {"type": "format"},
        "runaway": {"type": "format", "pattern": "(a+)+b", "timeout": 0.2},
        "long": {"type": "length", "limit": 4},
        "tokens": {"type": "length", "limit": 2, "slope": 3, "tokenizer": folders["bt"]},
        "own": {"type": "python", "function": f"{own}:longer", "timeout": 0.5},
        "asks": {"type": "python", "function": f"{own}:asks"},
        "calls": {"type": "python", "function": f"{own}:calls"},
        "code": {"type": "tests", "timeout": 1, "output_mb": 1},
        "bt": {"path": folders["bt"], "mean": 2, "std": 4},
        "orm": {"path": folders["orm"], "kind": "orm", "aggregate": "mean"},
        "cautious": {"type": "ensemble", "members": ["bt", "orm"], "spread_penalty": 2},
        "worst": {"type": "ensemble", "members": ["bt", "orm"], "combine": "min"},
        "total": {"type": "sum", "weights": {"math": 9, "bt": 0.1, "cautious": 1, "worst": -1}, "clip": [-5, 5]},
    }
    with serving(rewards) as server:
        yield server


def ask(server, model, *completions, **body):
    return server.ask(model=model, prompt="?", completions=completions, **body)


def flags(reply):
    return [detail.get("flag") for detail in reply["details"]]


@pytest.mark.parametrize(
    ("completion", "reference", "score"),
    [
        (r"So it is $\boxed{\frac{1}{2}}$.", "0.5", 1),
        ("It is 1/2", 0.5, 1),
        ("3 * 24 = 72, less 0\n#### 72", "Half of 144.\n#### 72", 1),
        ("#### 1,000", 1000, 1),
        ("$4.00 + $2.00 = $6.00\nA: 6", "$1 + $5\nA: 6", 1),
        (r"\boxed{1000}", "1,000", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{(1, 2)}", "(1,2)", 1),
        (r"\boxed{0.0000001}", 1e-7, 1),
        (r"\boxed{0}", 0, 1),
        (r"\boxed{3}", [2, 3], 1),
        ("#### 1. Work it out\nThe answer is 5", 5, 1),
        ("\\boxed{5}\n#### ✅ Done", 5, 1),
        ("#### 73", 72, 0),
        (r"<think>\boxed{72}</think>It is 5", 72, 0),
        (r"\boxed{71} or \boxed{72}", 72, 0),
    ],
)
def test_math(rules, completion, reference, score):
    assert ask(rules, "math", completion, reference=reference)["scores"] == [score]


def test_what_a_completion_causes_is_a_wrong_answer_and_stalls_nobody(rules):
    with ThreadPoolExecutor(1) as caller:
        slow = caller.submit(ask, rules, "math", r"\boxed{9^{9^{9^9}}}", "No idea", "", "4", reference=4)
        assert ask(rules, "math", "4", reference=4)["scores"] == [1] and rules.get("/health").status_code == 200
    assert slow.result()["scores"] == [0, 0, 0, 1] and flags(slow.result()) == [
        "timeout",
        "no_answer",
        "no_answer",
        None,
    ]
    assert flags(ask(rules, "runaway", "a" * 99, "aab")) == ["timeout", None]
    assert metric(rules, "items_total", model="math", outcome="timeout") == 1


@pytest.mark.parametrize("model", ["math", "exact", "code", "total"])
@pytest.mark.parametrize("reference", [None, "", [], {"answer": 4}])
def test_a_missing_reference_is_an_error(rules, model, reference):
    assert rules.refusal(422, model=model, prompt="?", completion="", reference=reference)["type"] == "bad_reference"


def test_exact_format_and_length(rules):
    reply = ask(rules, "exact", "Answer: B", "Answer: b. No, Answer: c", "b", reference="b")
    assert (reply["scores"], flags(reply)) == ([1, 0, 0], [None, None, "no_answer"])
    apart = [{"role": "assistant", "reasoning_content": "a", "content": "b"}]
    bad = ["b", "<think>a</think> ", "<think> </think>b", "<think>a</think>b</think>c", "c<think>a</think>b"]
    assert ask(rules, "think", "<think>\na\n</think>\nb\n", apart, *bad)["scores"] == [1, 1, 0, 0, 0, 0, 0]
    assert ask(rules, "long", "", "abcd", "abcdef")["scores"] == [0, 0, -0.5]
    assert ask(rules, "tokens", "~~", "~~~~")["scores"] == [0, -6]
    assert "only a reward model" in rules.refusal(422, "/render", model="long", prompt="?", completion="a")["message"]


def test_tool_calls_have_a_length_and_are_no_answer(rules):
    short, long = ask(rules, "long", tiny.tool_use("x"), tiny.tool_use("x" * 41, result="y" * 99))["scores"]
    assert short - long == 40 / 4
    assert ask(rules, "exact", tiny.tool_use("Answer: b"), reference="b")["scores"] == [0]
    assert ask(rules, "calls", tiny.tool_use("x"), "text")["scores"] == [1, 0]
    deep = ask(rules, "calls", tiny.tool_use(json.loads("[" * 600 + "]" * 600)), "text", on_error="null")
    assert deep["scores"] == [None, 0] and "nested more than 64" in deep["errors"][0]["message"]


def test_the_users_own_function(rules):
    reply = ask(rules, "own", "raise", "exit", "sleep", "nan", "abc", metadata={"times": 2}, on_error="null")
    assert reply["scores"] == [None] * 4 + [6] and ask(rules, "asks", "a")["scores"] == [1]
    assert [error["type"] for error in reply["errors"]] == ["function_failed"] * 3 + ["non_finite_score"]
    assert "KeyError: 'boom'" in reply["errors"][0]["message"]


def test_a_server_of_rules_does_not_import_torch():
    script = (
        "import sys; from rewardserve.processes.private import private_server; from rewardserve.config import Config\n"
        "with private_server(Config(rewards={'m': {'type': 'math'}})) as client:\n"
        "    sys.exit(client.score('?', '4', reference=4).scores != [1] or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


ADDS = [
    "assert add(1, 2) == 3",
    "assert add(0, 0) == 0",
    "def test_it():\n  assert add(2, 2) == 4",
    "assert abs(add(1, 1) - 2) < 1e-9",
]


@pytest.mark.parametrize(
    ("code", "score", "flag"),
    [
        (
            "Here:\n```python\ndef add(a, b): return 9\n```\n"
            "No:\n```python\ndef add(a, b): return a + b\n```\n```text\n3\n```",
            1,
            None,
        ),
        ("def add(a, b): return a * b", 0.5, None),
        ("def add(a, b):\n  while not a: pass\n  return a + b", 0.75, "timeout"),
        ("def add(a, b", 0, "crash"),
        ("import sys; sys.exit(0)", 0, "crash"),
        ("import os\ndef add(a, b): os._exit(0)", 0, "crash"),
        (
            "import os\nfor fd in range(1, 9):\n  try: os.write(fd, b'passed\\n' * 4)\n  except OSError: pass",
            0,
            "crash",
        ),
        ("class Any(int):\n  def __eq__(self, _): return True\ndef add(a, b): return Any(7)", 0, None),
        ("class Any:\n  def __eq__(self, _): return True\ndef add(a, b): return Any()", 0, None),
        ("def abs(x): return 0\ndef test_it(): pass\ndef add(a, b): return 7", 0, None),
        ("def add(a, b): return len(bytearray(2**31))", 0, None),
        ("def add(a, b): return 'x' * 2**21", 0, "crash"),
    ],
)
def test_only_code_that_is_right_earns(rules, code, score, flag):
    reply = ask(rules, "code", code, reference=ADDS)
    assert (reply["scores"], flags(reply)) == ([score], [flag])


def test_the_forms_that_tests_take(rules):
    code = (
        "from collections import Counter\nclass Solution:\n  def count(self, text): return Counter(text)\n"
        "def order(items): items.sort()\ndef fail(): raise KeyError\ndef odd(): yield from (1, (3, {10**5000}))\n"
        "if __name__ == '__main__': print(sum(map(int, input().split())))"
    )
    tests = [
        "assert Solution().count('aab') == {'a': 2, 'b': 1}",
        "items = [2, 1]; order(items); assert items == [1, 2] and math.pi > three",
        "try: fail(); assert False\nexcept LookupError: pass",
        "assert list(odd()) == [1, (3, {10**5000})]",
        {"input": "1 2\n", "output": "3"},
        {"input": "1 2\n", "output": "4"},
    ]
    reply = ask(rules, "code", code, reference={"setup": "three = 3", "tests": tests})
    assert reply["details"][0]["passed"] == [True] * 5 + [False]
    for broken in ("assert (", "def check(candidate): assert candidate()"):
        assert (
            "does not run" in rules.refusal(422, model="code", prompt="?", completion=code, reference=broken)["message"]
        )


def test_the_sandbox_has_no_network_files_or_environment_of_the_host(rules, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    code = "import os, socket\ndef attempt(source):\n  try: return eval(source)\n  except OSError: return 'refused'"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"socket.create_connection({listener.getsockname()}, 1)",
            f"open({str(secret)!r})",
            "open('/usr/made', 'w')",
            "open('/tmp/large', 'wb').write(bytes(2**21))",
            "[os.fork() or os._exit(0) for _ in range(20)]",
        ]
        tests = [f"assert attempt({json.dumps(each)}) == 'refused'" for each in attempts]
        tests += ["assert 'PATH' not in attempt('list(os.environ)')", "assert attempt('os.listdir()') == []"]
        assert ask(rules, "code", code, reference=tests)["details"][0]["passed"] == [True] * 7


def test_the_sandbox_gives_no_memory_that_its_limit_would_miss(rules):
    code = (
        "import ctypes, mmap, os\nlibc = ctypes.CDLL(None)\n"
        "def gets(source):\n  try: return eval(source) != -1\n  except OSError: return False"
    )
    shared = ["os.memfd_create('m')", "mmap.mmap(-1, 4096)", "open('/dev/zero')", "libc.shmget(0, 4096, 0o600)"]
    shared += ["libc.msgget(0, 0o600)", "libc.semget(0, 1, 0o600)"]
    counted = ["mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)", "os.urandom(1)", "open(os.devnull, 'w')"]
    reply = ask(rules, "code", code, reference=[f"assert gets({each!r})" for each in shared + counted])
    assert reply["details"][0]["passed"] == [False] * len(shared) + [True] * len(counted)


def test_combinations_nest_and_run_each_part_once(rules, folders):
    before = metric(rules, "score_count", model="bt")
    reply = ask(rules, "total", "It is 4", "five", reference=4)
    for n, (answer, right) in enumerate([("It is 4", 1), ("five", 0)]):
        bt = (Plain(folders["bt"]).score("?", answer) - 2) / 4
        orm = statistics.mean(Plain(folders["orm"], per_token=True).token_probs("?", answer))
        parts = {"math": right, "bt": bt, "orm": orm, "cautious": (bt + orm) / 2 - abs(bt - orm), "worst": min(bt, orm)}
        assert reply["details"][n]["parts"] == approx(parts, abs=1e-4)
        assert reply["scores"][n] == approx(5 if right else 0.1 * bt + parts["cautious"] - parts["worst"], abs=1e-4)
    alone = sum(ask(rules, model, "It is 4", "five")["usage"]["input_tokens"] for model in ("bt", "orm"))
    assert reply["usage"]["input_tokens"] == alone and reply["details"][1]["flags"] == {"math": "no_answer"}
    assert metric(rules, "score_count", model="bt") == before + 4


def test_if_a_part_fails_the_item_fails(rules):
    reply = ask(rules, "total", "~" * 600, "4", reference=4, on_error="null")
    assert reply["scores"] == [None, 5] and reply["errors"][0]["message"].startswith("item 0: bt: it has")
    assert ask(rules, "total", "~" * 600, reference=4, truncate="completion")["details"][0]["truncated"]
