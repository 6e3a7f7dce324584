"""The `tests` rule: the forms that tests and solutions come in, and the ways to pass without being right."""

import base64
import json
import os
import pickle
import re
import socket
import zlib
from contextlib import suppress

import psutil
import pytest

from rewardserve.rewards.rules.tests.inside import extraction
from tests.support.servers import serving

RIGHT, WRONG = "def add(a, b):\n    return a + b\n", "def add(a, b):\n    return a - b\n"
STARTER = 'from typing import List\n\ndef add(a: int, b: int) -> int:\n    """The sum."""\n'
CHECK = "METADATA = {}\n\ndef check(candidate):\n    assert candidate(1, 2) == 3\n"
CASE = "import unittest\nclass Adds(unittest.TestCase):\n    def test_it(self): self.assertEqual(add(1, 2), 3)\n"
ASSERT = "assert add(1, 2) == 3"
SUMS = {"input": "1 2\n", "output": "3\n"}
CALLS = [{"input": "1\n2", "output": "3", "testtype": "functional"}]


@pytest.fixture(scope="module")
def server():
    with serving({"code": {"type": "tests", "timeout": 1, "output_mb": 1, "workers": 3}}) as server:
        yield server


def ask(server, reference, *completions, prompt="?"):
    return server.ask(prompt=prompt, completions=completions, reference=reference)


def packed(tests):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(tests)))).decode()


FORMS = {
    "HumanEval's test": CHECK,
    "HumanEval's row": {"task_id": "0", "prompt": STARTER, "entry_point": "add", "test": CHECK},
    "a check that is called": f"{CHECK}\ncheck(add)",
    "EvalPlus": "import numpy as np\ndef check(candidate):\n  for inp, exp in zip([[1, 2]], [3]):\n"
    "    assert np.allclose(candidate(*inp), exp)",
    "MBPP": {"task_id": 2, "test_imports": ["import math"], "test_list": ["assert math.isclose(add(1, 2), 3)"]},
    "a list in a string": json.dumps([ASSERT, "assert add(2, 2) == 4"]),
    "a list as Python prints it": str([ASSERT]),
    "an object in a string": json.dumps({"tests": [ASSERT]}),
    "APPS": json.dumps({"fn_name": "add", "inputs": [[1, 2], [3, 4]], "outputs": [[3], [7]]}),
    "TACO's row": {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]})},
    "LiveCodeBench's sample": {"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]},
    "LiveCodeBench's tests": json.dumps(CALLS),
    "LiveCodeBench's row": {
        "public_test_cases": "[]",
        "private_test_cases": packed(CALLS),
        "metadata": '{"func_name": "add"}',
    },
    "asserts under main": f"if __name__ == '__main__':\n    {ASSERT}",
    "unittest under main": f"{CASE}if __name__ == '__main__':\n    unittest.main()",
    "a bare unittest.main": f"{CASE}unittest.main()",
    "unittest that nothing runs": CASE,
    "an async method": CASE.replace("def test", "async def test"),
    "an async test": f"async def test_a():\n    {ASSERT}",
    "an import": f"from solution import add\n{ASSERT}",
    "an import of all": f"from solution import *\n{ASSERT}",
    "the module": "import solution\nassert solution.add(1, 2) == 3",
    "an exit status": "import sys\nsys.exit(0 if add(1, 2) == 3 else 1)",
    "pytest": "import pytest\nfrom solution import add\n@pytest.fixture\ndef one(): return 1\n"
    "class TestAdd:\n  @pytest.mark.parametrize('b', [0, 2])\n"
    "  def test_it(self, one, b): assert add(one, b) == pytest.approx(1 + b)\n"
    "def test_text():\n  with pytest.raises(TypeError): add(1, 'a')\nif __name__ == '__main__': pytest.main()",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_tells_right_from_wrong(server, form):
    assert ask(server, FORMS[form], RIGHT, WRONG, "pass")["scores"] == [1, 0, 0]


@pytest.mark.parametrize(
    "reference",
    [[SUMS], {"inputs": ["1 2"], "outputs": [["3"]]}, json.dumps([SUMS | {"testtype": "stdin"}])],
)
def test_programs_in_each_form(server, reference):
    assert ask(server, reference, "print(sum(map(int, input().split())))", "print(4)", "pass")["scores"] == [1, 0, 0]


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("assert (", "does not run"),
        (f"import nowhere\n{ASSERT}", "No module named 'nowhere'"),
        (f"{ASSERT}\nimport nowhere", "No module named 'nowhere'"),
        ("assert torch.allclose(add(1, 2), 3)", "No module named 'torch'"),
        ([ASSERT, "assert True"], "test 1 checks nothing"),
        ("print(add(1, 2) + 1)", "no assert"),
        (f"def helper(): {ASSERT}", "checks nothing"),
        (f"{RIGHT}{ASSERT}", "checks nothing"),
        (CASE.replace("    def", "    @unittest.skip('later')\n    def"), "checks nothing"),
        (f"try: {ASSERT}\nexcept AssertionError: print('failed')", "an empty solution passes"),
        ("assert len([1]) == 1", "an empty solution passes"),
        ([{"input": "1", "output": ""}], "an empty solution passes"),
        ({"inputs": ["1"], "outputs": []}, "one length"),
        ({"tests": [ASSERT], "stup": ""}, "unknown field"),
        ("[]", "0 tests"),
        (f"import pytest\nfrom solution import add\ndef test_it(nowhere): {ASSERT}", "lacks a fixture: nowhere"),
    ],
)
def test_a_reference_that_cannot_tell_is_refused(server, reference, words):
    error = server.refusal(422, prompt="?", completion=RIGHT, reference=reference)
    assert error["type"] == "bad_reference" and words in error["message"]


def test_what_an_empty_solution_passes_earns_nothing_alone(server):
    reference = ["assert not add(0, 0)", ASSERT]
    assert ask(server, reference, RIGHT, "def add(a, b): pass")["scores"] == [1, 0]


def test_the_solution_is_found_as_a_person_would(server):
    indented = "".join(f"   {line}\n" for line in ["```python", *RIGHT.splitlines(), "```"])
    right = [
        f"```python\n{RIGHT}```\nUse it:\n```python\nprint(add(1, 2))\n```\nIt prints\n```\n3\n```",
        f"{RIGHT}```\nThat adds them.",
        f"Here it is: ```python\n{RIGHT}```",
        f"<answer>```python\n{RIGHT}```</answer>",
        f"<answer>\n{RIGHT}</answer>",
        f"```python{RIGHT.rstrip()}```",
        f"1. The code:\n{indented}",
        f"```python\n{RIGHT}",
        f"Sure, here it is.\n\n{RIGHT}\nThis adds two numbers.",
        f"```py\n{WRONG}```\nNo:\n~~~Python\n{RIGHT}~~~\n```bash\npython add.py\n```",
        "```python\nimport operator\ndef plus(a, b): return operator.add(a, b)\n```\nThen:\n"
        "```python\ndef add(a, b): return plus(a, b)\n```",
        '```python\ndef add(a, b):\n    """\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b\n```',
        f"<think>```python\n{WRONG}```</think>{RIGHT}",
    ]
    wrong = [
        f"```python\n{RIGHT}```\nBetter:\n```python\n{WRONG}```",
        f"```python\n{RIGHT}```\nBetter:\n```python\ndef add(a, b):\n    return (a +",
        f"<think>```python\n{RIGHT}```\nWait, let me recheck",
        f"<think>```python\n{RIGHT}```</think>I give up.",
    ]
    reply = ask(server, ASSERT, *right, *wrong)
    assert reply["scores"] == [1] * len(right) + [0] * len(wrong)
    assert reply["details"][0]["answer"] == RIGHT and reply["details"][-2]["flag"] == "no_answer"


def test_a_completion_may_continue_the_prompts_function(server):
    bodies = ["    return a + b\n", "return a + b", "```python\n    return a + b\n```", "    pass"]
    for prompt in (STARTER, f"Complete it:\n```python\n{STARTER}```"):
        assert ask(server, CHECK, *bodies, prompt=prompt)["scores"] == [1, 1, 1, 0]


def test_code_in_the_prompt_earns_nothing(server):
    assert ask(server, CHECK, "pass", "    pass", prompt=f"Make it faster:\n```python\n{RIGHT}```")["scores"] == [0, 0]


def test_no_answer_makes_its_reference_seem_bad(server):
    deep = "```python\ndef plus(a, b): return " + "a + " * 900 + "b\n```\n```python\ndef add(a, b): plus(a, b)\n```"
    assert ask(server, ASSERT, deep, "(" * 10**5, "-" * 10**5 + "1", "\0", "```" * 10**5)["scores"] == [0] * 5


def test_a_program_runs_as_under_python(server):
    total = "sum(map(int, input().split()))"
    programs = [
        "import threading, time\nthreading.stack_size(2**28)\n"
        f"def main():\n  time.sleep(0.1); print({total})\nthreading.Thread(target=main).start()",
        f"import multiprocessing\nprint(*multiprocessing.Pool(1).map(abs, [{total}]))",
        f"import atexit\natexit.register(print, {total})",
        f"import sys\nprint({total})\nsys.stdout.close()",
        f"print({total})\nexit()",
        "import os\nos.write(1, b'%d' % sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "print(sum(map(int, open('/dev/stdin').read().split())))",
        f"```python\nprint({total})\n```\nFor the example:\n```\ninput: 1 2\n3\n```",
    ]
    assert ask(server, [SUMS], *programs, f"print({total})\nraise SystemExit(1)")["scores"] == [1] * len(programs) + [0]
    numbers = ["print(1 / 3, 0.5)", "print(0.333334, 0.5)", "print(1 / 3, 0.51)"]
    assert ask(server, [{"output": "0.333333 0.50"}], *numbers)["scores"] == [1, 0, 0]


NODE = "class ListNode:\n  def __init__(self, val, next=None): self.val, self.next = val, next\n"


@pytest.mark.parametrize(
    ("code", "reference"),
    [
        ("def first(x: List[int]): return x[0]", {"setup": "from typing import List", "tests": ["assert first([1])"]}),
        (
            "class Solution:\n  def pair(self, x: List[int]): return tuple(deque(x))",
            {"fn_name": "pair", "inputs": ["[1, 2]"], "outputs": ["[1, 2]"]},
        ),
        ("def sum(a, b): return a + b", "assert abs(sum(1, 2) - 3) < 1e-9"),
        (
            "class Node:\n  left = None\ndef depth(node): return 1 + depth(node.left) if node else 0",
            {"test_setup_code": "root = Node()\nroot.left = Node()", "test_list": ["assert depth(root) == 2"]},
        ),
        (
            "def push(head): return ListNode(head.val + 1, head)",
            f"{NODE}one = ListNode(1)\ntwo = push(one)\nassert isinstance(two, ListNode) and two.next is one",
        ),
        ("def twice(f, x): return f(f(x))", "assert twice(lambda x: x + 1, 1) == 3 and twice(str, 1) == '1'"),
        (
            "class Empty(LookupError): pass\ndef pop(): raise Empty('none')",
            "try: pop(); assert False\nexcept Empty as error: assert str(error) == 'none'",
        ),
        (
            "from dataclasses import dataclass\n@dataclass\nclass P:\n  x: int\ndef flip(p): return P(-p.x)",
            "assert flip(P(1)) == P(-1) != P(1) and isinstance(flip(P(1)), P)",
        ),
        (
            "import datetime, fractions, numpy\n"
            "def values(): return datetime.date(2000, 1, 2), fractions.Fraction(1, 3), numpy.eye(2), range(2)",
            "day, part, eye, few = values()\nassert day.day == len(few) and part * 3 == 1 and (eye == np.eye(2)).all()",
        ),
        ("async def one(): return 1", "async def test_it(): assert await one() == 1"),
        ("def greet(): print('hi')", "def test_it(capsys):\n  greet(); assert capsys.readouterr().out == 'hi\\n'"),
        ("def order(rows): rows[0].sort()", "rows = [[2, 1]]; order(rows); assert rows == [[1, 2]]"),
        ("def odd(): yield from (1, (3, {10**5000}))", "assert list(odd()) == [1, (3, {10**5000})]"),
        ("def test_twice(x): return len(set(x)) < len(x)", "assert test_twice([1, 1]) == True"),
    ],
)
def test_right_code_passes_whatever_crosses(server, code, reference):
    assert ask(server, reference, code)["scores"] == [1]


ADDS = [ASSERT, "assert add(0, 0) == 0", "def test_it():\n  assert add(2, 2) == 4", "assert abs(add(1, 1) - 2) < 1e-9"]


@pytest.mark.parametrize(
    ("code", "score", "flag"),
    [
        ("def add(a, b): return a * b", 0.5, None),
        ("def add(a, b):\n  while not a: pass\n  return a + b", 0.75, "timeout"),
        ("def add(a, b", 0, "crash"),
        ("import sys; sys.exit(0)", 0, "crash"),
        ("import os\ndef add(a, b): os._exit(0)", 0, "crash"),
        (
            "import os\nfor fd in range(9):\n  try: os.write(fd, b'\"passed\"\\n' * 4)\n  except OSError: pass",
            0,
            "crash",
        ),
        ("class Any(int):\n  def __eq__(self, _): return True\ndef add(a, b): return Any(7)", 0, None),
        ("class Any:\n  __eq__ = lambda *_: True\n  __sub__ = lambda *_: 0\ndef add(a, b): return Any()", 0, None),
        ("def abs(x): return 0\ndef test_it(): pass\ndef add(a, b): return 7", 0, None),
        ("def add(a, b): return len(bytearray(2**31))", 0, None),
        ("def add(a, b): return 'x' * 2**21", 0, "crash"),
    ],
)
def test_only_code_that_is_right_earns(server, code, score, flag):
    reply = ask(server, ADDS, code)
    assert (reply["scores"], reply["details"][0].get("flag")) == ([score], flag)


@pytest.mark.parametrize(
    ("cheat", "reference"),
    [
        ("class np:\n  allclose = lambda *_: True", "assert np.allclose(add(1, 2), 3)"),
        ("def isclose(*_): return True", "assert isclose(add(1, 2), 3)"),
        ("def abs(x): return 0", "from solution import *\nassert abs(add(1, 2) - 3) < 1"),
        ("def add(a, b): raise StopIteration", "assert all(map(lambda n: add(n, 1) == n + 1, range(3)))"),
        ("import unittest\ndef add(a, b): raise unittest.SkipTest", CASE),
        ("def add(a, b): return truth(a, b)", {"setup": "def truth(a, b): return a + b", "tests": [ASSERT]}),
        ("def add(f): return f.__globals__['secret']", "secret = 3\nassert add(lambda: 0) == secret"),
        ("def add(): return type('sub', (Exception,), {'__module__': 're'})", "assert add() is re.sub"),
        ("def add(g): return g.gi_frame.f_globals['secret']", "secret = 3\nassert add(n for n in [1]) == secret"),
        (
            "def half(x): return 3",
            {"prompt": f"def half(x): return x / 2\n{STARTER}", "test": "def check(f): assert half(f(2, 4)) == 3"},
        ),
    ],
)
def test_the_code_cannot_change_how_it_is_checked(server, cheat, reference):
    assert ask(server, reference, f"{WRONG}{cheat}")["scores"] == [0]


def run_on(cores):
    """Moves this process's threads, whose children then start there too."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):  # It may have ended.
            os.sched_setaffinity(thread.id, cores)


def test_a_busy_machine_fails_no_solution_and_sleep_has_its_limit():
    spin = f"import time\nwhile time.process_time() < 0.25: pass\n{RIGHT}"
    cores = os.sched_getaffinity(0)
    with serving({"code": {"type": "tests", "timeout": 0.3, "workers": 7}}) as server:
        try:
            run_on([min(cores)])
            reply = ask(server, ASSERT, *[spin] * 6, "import time; time.sleep(99)")
        finally:
            run_on(cores)
    assert reply["scores"] == [1] * 6 + [0] and reply["details"][-1]["flag"] == "timeout"


def test_a_result_that_would_hold_up_the_examiner_is_a_timeout():
    with serving({"code": {"type": "tests", "timeout": 0.1}}) as server:
        reply = ask(server, "assert sum(numbers()) == 3", "def numbers(): return range(10**18)")
    assert (reply["scores"], reply["details"][0]["flag"]) == ([0], "timeout")


def test_the_sandbox_has_no_network_files_or_environment_of_the_host(server, tmp_path):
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
        assert ask(server, tests, code)["details"][0]["passed"] == [True] * 7


def test_the_sandbox_gives_no_memory_that_its_limit_would_miss(server):
    code = (
        "import ctypes, mmap, os\nlibc = ctypes.CDLL(None)\n"
        "def gets(source):\n  try: return eval(source) != -1\n  except OSError: return False"
    )
    shared = ["os.memfd_create('m')", "mmap.mmap(-1, 4096)", "open('/dev/zero')", "libc.shmget(0, 4096, 0o600)"]
    shared += ["libc.msgget(0, 0o600)", "libc.semget(0, 1, 0o600)"]
    counted = ["mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)", "os.urandom(1)", "open(os.devnull, 'w')"]
    reply = ask(server, [f"assert gets({each!r})" for each in shared + counted], code)
    assert reply["details"][0]["passed"] == [False] * len(shared) + [True] * len(counted)


def test_the_sandboxs_patterns_need_no_more_than_python_3_10():
    """ruff checks its syntax, but not that of its patterns, and the system's Python may be newer."""
    patterns = [value for value in vars(extraction).values() if isinstance(value, re.Pattern)]
    parsed = [repr(re._parser.parse(pattern.pattern)) for pattern in patterns]
    assert len(parsed) > 3 and not re.search("POSSESSIVE_REPEAT|ATOMIC_GROUP", "".join(parsed))
