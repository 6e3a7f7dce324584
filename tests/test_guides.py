"""The guides' examples, read from their pages and run: what a page shows is what a reader gets."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from pytest import approx

from tests.support import tiny
from tests.support.commands import run_command
from tests.support.endpoints import KEY, endpoint_of
from tests.support.paths import ROOT
from tests.support.servers import serving
from tests.support.training import train


class Section:
    """A page's text from one heading to the next."""

    def __init__(self, page, heading):
        text = (ROOT / f"docs/{page}.md").read_text()
        self.text = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", text, re.DOTALL | re.MULTILINE)[1]

    def blocks(self, language):
        return re.findall(rf"```{language}\n(.*?)```", self.text, re.DOTALL)

    def save(self, language, file):
        assert f"`{file}`" in self.text
        Path(file).write_text(self.blocks(language)[0])

    def rewards(self, **stand_ins):
        """`stand_ins` replace the keys of those names, in each table that has them."""
        tables = tomllib.loads(self.blocks("toml")[0])["rewards"]
        return {name: {key: stand_ins.get(key, table[key]) for key in table} for name, table in tables.items()}

    def request(self):
        return json.loads(self.blocks("json")[0])

    def rows(self, block=0):
        return [json.loads(line) for line in self.blocks("jsonl")[block].splitlines()]

    def table(self):
        """Each row after the header, with each cell as a list of its code spans."""
        lines = re.findall(r"^\|(.*)\|$", self.text, re.MULTILINE)[2:]
        assert lines
        return [[re.findall("`(.*?)`", cell) for cell in line.split("|")] for line in lines]

    def check_reply(self, server, **options):
        request, shown = map(json.loads, self.blocks("json"))
        reply = server.ask(**request, **options)
        assert {field: reply[field] for field in shown} == shown

    def check_console(self, capsys):
        """A line of "..." stands for any lines."""
        command, *shown = self.blocks("console")[0].splitlines()
        run_command(command.removeprefix("$ "))
        printed = re.sub(" +\n", "\n", capsys.readouterr().out)
        pattern = "".join(r"(.*\n)*" if line.strip() == "..." else re.escape(f"{line}\n") for line in shown)
        assert re.fullmatch(pattern, printed), printed


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def first_server(folders):
    """The config that opens the guides, with a tiny model."""
    rewards = Section("rewards", "Rules and combinations").rewards(path=folders["bt"])
    rewards["correct"]["workers"] = 1  # Each would import SymPy.
    with serving(rewards | {"exact": {"type": "exact"}}) as server:
        yield server


def test_a_rule_beside_a_model(first_server):
    section = Section("rewards", "Rules and combinations")
    section.check_reply(first_server)
    correct, helpful, total = (
        first_server.scores(**section.request() | {"model": model}) for model in ("correct", "helpful", None)
    )
    assert total == approx([rule + model / 10 for rule, model in zip(correct, helpful, strict=True)], abs=1e-4)


def test_a_users_function():
    section = Section("rewards", "Your own function")
    section.save("python", "style.py")
    with serving(section.rewards()) as server:
        section.check_reply(server)


@pytest.mark.parametrize("heading", ["Combinations", "Routes"])
def test_combinations(heading, folders):
    section = Section("rewards", heading)
    with serving(section.rewards(path=folders["bt"])) as server:
        section.check_reply(server)


def test_a_pairwise_judge(monkeypatch):
    def prefers_paris(body):
        return "Verdict: A" if "<answer-A>\nParis" in body["messages"][0]["content"] else "Verdict: B"

    section = Section("judges", "Judges")
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with endpoint_of(prefers_paris) as endpoint, serving(section.rewards(**endpoint.where)) as server:
        section.check_reply(server)


def test_a_local_judge():
    rewards = Section("judges", "Where it runs").rewards(path=tiny.save_scripted("judge", {"Yes": 0.8, "No": 0.2}))
    with serving(rewards) as server:
        assert server.scores(prompt="2+2?", completion="4") == approx([0.8], abs=1e-3)


def test_a_judge_gets_the_question_that_is_shown():
    section = Section("judges", "The question")
    with endpoint_of(lambda _: "Verdict: Polite") as endpoint, serving(section.rewards(**endpoint.where)) as server:
        assert server.scores(**section.request()) == [1]
        [(_, _, body)] = endpoint.calls
    assert body["messages"] == [{"role": "user", "content": section.blocks("text")[0].rstrip()}]


def test_a_pattern_finds_the_verdict():
    section = Section("judges", "The verdict")
    score, reply = re.search(r"scores ([\d.]+)\sfor\sthe\sreply\s`(.*?)`", section.text).groups()
    with endpoint_of(lambda _: reply) as endpoint, serving(section.rewards(**endpoint.where)) as server:
        assert server.scores(prompt="2+2?", completion="4") == [float(score)]


def test_the_answer_is_shown_in_the_detail(first_server):
    Section("answers", "What counts as the answer").check_reply(first_server, model="correct")


@pytest.mark.parametrize(
    ("heading", "rule"), [("Reasoning and turns", "exact"), ("Finding the final answer", "correct")]
)
def test_the_answers_that_are_found(first_server, heading, rule):
    for [completion], shown, *_ in Section("answers", heading).table():
        [detail] = first_server.ask(model=rule, prompt="?", completion=completion, reference="0")["details"]
        assert [detail.get("answer")] == (shown or [None]), completion


def test_the_answers_that_are_equal(first_server):
    for _, [answer], equal, unequal in Section("answers", "Comparing it").table():
        for reference in equal + unequal:
            body = {"prompt": "?", "completion": f"The answer is {answer}", "reference": reference}
            assert first_server.scores(model="correct", **body) == [reference in equal], body


def test_code_is_tested():
    opening = Section("code", "Testing code")
    with serving(opening.rewards()) as server:
        opening.check_reply(server)
        Section("code", "References").check_reply(server)


def test_pairs_train_a_model_with_the_files_that_are_named(tmp_path, folders):
    section = Section("training", "Training")
    output = train(tmp_path, "bt", folders["base"], section.rows(), plotted=True)
    files = re.findall(r"`(\w+\.(?:md|png|json))`", section.text)
    assert files and all(Path(output, file).exists() for file in files)
    with serving(output) as server:
        assert all(server.ask("/compare", **pair)["margin"] > 0 for pair in section.rows())


@pytest.mark.parametrize(("block", "kind"), [(0, "orm"), (1, "prm")])
def test_the_other_kinds_train_on_their_rows(tmp_path, folders, block, kind):
    output = train(tmp_path, kind, folders["base"], Section("training", "Data").rows(block), epochs=1)
    with serving(output) as server:
        assert server.ask(prompt="2+2?", completion="4")["kind"] == kind


def test_objectives_are_trained_and_weighed_again(tmp_path, folders):
    section = Section("training", "Several objectives")
    objectives = re.search("`--objectives (.*?)`", section.text)[1]
    output = train(tmp_path, "bt", folders["base"], section.rows(), epochs=1, objectives=objectives)
    rewards = section.rewards(path=output)
    with serving(rewards) as server:
        reply = server.ask(prompt="2+2?", completion="4")
    outputs, weights = reply["details"][0]["objectives"], rewards["correct"]["objectives"]
    assert reply["scores"] == approx([sum(outputs[name] * weights[name] for name in weights)], abs=1e-4)


def test_an_evaluation_prints_what_is_shown(capsys):
    section = Section("evaluation", "Evaluation")
    section.save("toml", "short.toml")
    section.save("jsonl", "labelled.jsonl")
    section.check_console(capsys)


def test_an_audit_prints_what_is_shown(capsys):
    section = Section("hacking", "Before a run")
    section.save("python", "trusting.py")
    section.save("toml", "trusting.toml")
    section.save("jsonl", "sums.jsonl")
    section.check_console(capsys)


def test_the_record_can_be_queried_and_has_the_columns_that_are_listed():
    section = Section("hacking", "Recording")
    with serving({"short": {"type": "length", "limit": 2}}, record="rollouts") as server:
        server.ask(prompt="2+2?", completions=["four", "4"])
    exec(section.blocks("python")[0], scope := {})
    assert [row[1:] for row in scope["best"].fetchall()] == [(0, "4"), (-1, "four")]
    assert set(scope["table"].columns) == {name for names, _ in section.table() for name in names}
