"""The README and the docs: their commands, requests, configs and links, and the demo that they show."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from rewardserve.config import Config
from rewardserve.model.formats.native import Manifest
from rewardserve.processes.private import with_options
from rewardserve.rewards.loading import read_settings
from tests.support import tiny
from tests.support.commands import run_command
from tests.support.families import Made
from tests.support.judge_prompts import save_prompts
from tests.support.paths import ROOT
from tests.support.plain import chat
from tests.support.servers import metric, serve_command, serving, serving_config
from tests.support.texts import SMOL

PAGES = {page.stem: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
ADDRESS = r"(http://127.0.0.1|localhost):8000"
# Commands that install, that need another project, or that have a test of their own.
NOT_RUN = r"pip |ray |python (-m (verl|openrlhf|benchmarks)|train.py|examples/)|.*(docker compose|--replicas)"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    """Ours, but for a synopsis, and for Ray, which the stress checks run."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if re.match(r"(?!.*(\[options]|--replicas))(reward|curl|python examples/)", line)]


def whole_commands(block):
    """A command goes on after a backslash, and inside single quotes."""
    return re.findall(r"(?:'[^']*'|[^'\n])+", block.replace("\\\n", ""))


def run(line, must_succeed=True, **options):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    line = re.sub("^curl", "curl --fail-with-body", line) if must_succeed else line
    done = subprocess.run(shlex.split(line), env=env, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def assert_resembles(reply, shown):
    """A page may leave fields out, and makes up whatever depends on the weights."""
    if isinstance(shown, dict):
        for name, value in shown.items():
            assert name in reply
            if name in ("votes", "ranking"):  # Their order follows the scores.
                assert [each.keys() for each in reply[name]] == [each.keys() for each in value]
            elif name not in ("fingerprint", "label", "input_tokens", "computed_tokens"):
                assert_resembles(reply[name], value)
    elif isinstance(shown, list):
        for given, value in zip(reply, shown, strict=True):
            assert_resembles(given, value)
    elif isinstance(shown, float):
        assert isinstance(reply, float)
    else:
        assert reply == shown


class Trainer:
    """Stands in for TRL's, which trains for real in the test of examples/grpo.py."""

    def __init__(self, model, reward_funcs, train_dataset):
        self.reward, self.prompts = reward_funcs, train_dataset["prompt"]

    def train(self):
        assert len(self.reward(prompts=self.prompts, completions=["4"])) == 1


class Reader:
    """Follows a page from the top. Calls go to the server that the page last started, or at first to the demo."""

    def __init__(self, demo, stand_ins, monkeypatch, servers):
        self.demo, self.server = demo, demo
        self.stand_ins, self.monkeypatch, self.servers = stand_ins, monkeypatch, servers
        self.scope = {"model": None, "dataset": {"prompt": ["2+2?"]}}
        self.replies, self.scores = [], []
        monkeypatch.setattr("rewardserve.processes.serve.serve", self.serve)

    def follow(self, page):
        found = re.findall(r"```(\w+)\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
        for (language, block), (_, following) in zip(found, [*found[1:], ("", "")], strict=True):
            for shown, stand_in in self.stand_ins.items():
                block = block.replace(shown, stand_in)
            match language:
                case "sh":
                    for line in whole_commands(block):
                        self.command(line, must_succeed=not following.startswith('{"error"'))
                case "python":
                    exec(re.sub(ADDRESS, self.server.url, block), self.scope)
                case "toml":
                    Path(block.splitlines()[0].removeprefix("# ")).write_text(block)
                case "jsonl":
                    Path("rows.jsonl").write_text(block)
                case "json":
                    self.json(block)
                case _:
                    assert language == "text"

    def command(self, line, must_succeed):
        line = re.sub(ADDRESS, self.server.url, os.path.expandvars(line))
        if line == "rewardserve serve demo":
            self.server = self.demo
        elif line.startswith("export "):
            self.monkeypatch.setenv(*line.removeprefix("export ").split("="))
        elif line.startswith("curl "):
            self.replies.append(run(line, must_succeed))
        elif not re.match(NOT_RUN, line):
            run_command(line)

    def serve(self, config):
        self.servers.close()
        on_loopback = with_options(config, host="127.0.0.1", port=0, device="cpu", cache_mb=16)
        self.server = self.servers.enter_context(serving_config(on_loopback))

    def json(self, block):
        """A checkpoint's file, requests on a line each, or the reply to the last curl."""
        if '"format_version"' in block:
            Manifest.model_validate_json(block)
        elif '"prompt"' in block:
            self.scores.append([self.server.scores(**json.loads(line)) for line in block.splitlines()])
        else:
            assert_resembles(json.loads(self.replies[-1]), json.loads(block))


@pytest.fixture(scope="module")
def demo():
    with serve_command("demo") as (server, _):
        yield server


@pytest.fixture
def reader(demo, folders, tmp_path, monkeypatch):
    """Tiny checkpoints stand in for those on the hub."""
    monkeypatch.chdir(tmp_path)
    skywork = tiny.save(tmp_path / "skywork", max_position_embeddings=16384)
    stand_ins = {"Skywork/Skywork-Reward-V2-Qwen3-0.6B": skywork, SMOL: folders["base"]}
    with ExitStack() as servers:
        yield Reader(demo, stand_ins, monkeypatch, servers)


def test_the_readme_request_gets_the_readme_reply(demo):
    [curl] = (line for line in commands("README") if line.startswith("curl"))
    reply, shown = json.loads(run(curl.replace("localhost:8000", demo.url))), json.loads(blocks("README", "json")[0])
    # The fingerprint covers the libraries' versions, so a reader's is another.
    assert reply == shown | {"scores": approx(shown["scores"], abs=1e-3), "fingerprint": reply["fingerprint"]}


def test_the_readmes_three_lines_give_a_trainer_its_reward(demo):
    [code] = blocks("README", "python")
    scope = {"GRPOTrainer": Trainer, "model": None, "dataset": {"prompt": ["2+2?"]}}
    exec(re.sub(ADDRESS, demo.url, code), scope)
    scope["trainer"].train()


@pytest.mark.parametrize("page", ["choosing", "api", "operations"])
def test_a_pages_examples_run(reader, page):
    reader.follow(page)


def test_the_quick_start_mixes_a_model_with_a_rule(reader, folders):
    reader.stand_ins["demo --config"] = f"demo-bt={folders['bt']} --config"  # Loading the demo again would be slow.
    reader.follow("quickstart")
    mixed = json.loads(reader.replies[-1])
    parts = [detail["parts"] for detail in mixed["details"]]
    assert [part["correct"] for part in parts] == [1, 0]
    assert mixed["scores"] == approx([part["correct"] + 0.1 * part["demo-bt"] for part in parts])


def test_the_trainers_examples_run(reader, monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", SimpleNamespace(GRPOTrainer=Trainer))
    reader.follow("trainers")
    assert len(reader.scope["result"].advantages) == 2 and len(reader.scope["many"].scores) == 3


def test_the_serving_guide_scores_its_file(reader, folders):
    Path("runs").mkdir()
    Path("runs/prm").symlink_to(folders["prm"])
    reader.follow("serving")
    rows = {name: len(Path(f"{name}.jsonl").read_text().splitlines()) for name in ("rows", "scored", "sft")}
    assert rows == {"rows": 3, "scored": 3, "sft": 2} and Path("dpo.jsonl").exists()


def test_conversations_are_read_as_their_page_says(reader):
    reader.follow("conversations")
    assert json.loads(reader.replies[0])["items"][0]["text"].endswith(blocks("conversations", "text")[0])
    assert reader.scores
    for first, second in reader.scores:
        assert first == approx(second, abs=1e-4)


def test_the_stated_recipe_loads(reader):
    Made("runs/my-prm", "ProcessRewardModel", {"head.weight": (3, 32)})
    reader.follow("checkpoints")
    assert reader.server.rendered(prompt="2+2?", completion="4")["text"] == "2+2?\nReasoning trace:\n4\n<step>\n"


def test_every_config_that_is_shown_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_prompts()
    pages = PAGES.keys() - {"quickstart"}  # Its config needs the command line's reward, and its own test serves it.
    configs = [*(block for page in pages for block in blocks(page, "toml")), (ROOT / "examples/grpo.toml").read_text()]
    assert len(configs) > 4 and all(read_settings(Config(**tomllib.loads(config))) for config in configs)


def test_the_examples_run(demo, folders):
    best, search = (
        run(f"{line} --url {demo.url} --policy {folders['base']}", cwd=ROOT).splitlines()
        for line in commands("choosing")
    )
    scores = [float(line.split()[0]) for line in best]
    assert len(scores) == 4 and scores == sorted(scores, reverse=True) and 0 < float(search[-1].split()[0]) < 1


def test_trls_grpo_trains_on_mixed_tasks_through_one_route(tmp_path, monkeypatch, folders):
    """A policy that always calls the tool, and a tiny reward model, stand in for the real ones."""
    call = '\n{"name": "stock", "arguments": {"item": "pens"}}\n'
    policy = tiny.save_scripted(tmp_path / "policy", "<tool_call>", call, "</tool_call>")
    tables = tomllib.loads((ROOT / "examples/grpo.toml").read_text())["rewards"]
    tables["chat"]["path"] = tiny.save(tmp_path / "chat", max_position_embeddings=4096)
    monkeypatch.chdir(ROOT)
    with serving(tables) as server:
        output = run(f"python examples/grpo.py --url {server.url} --policy {policy} --steps 12 --warm-up 2")
        routes = [metric(server, "route_items_total", route=task) for task in ("math", "chat", "tools")]
    assert routes == [32] * 3 and "rewards/total/parts/tools: " in output and "call_frequency: 0.00" not in output


def test_the_other_commands_run_in_a_readers_order(tmp_path, monkeypatch, folders):
    """Tiny checkpoints and a folder stand in for what is on the hub."""
    monkeypatch.chdir(tmp_path)
    pairs = [{"prompt": f"{n}+1?", "chosen": f"It is {n + 1}.", "rejected": "No."} for n in range(20)]
    answers = [{"prompt": pair["prompt"], "completion": pair["chosen"], "reference": 1} for pair in pairs]
    for name, rows in {"pairs": pairs, "rows": answers, "ours": answers, "baseline": answers}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("judges.toml").write_text("[rewards.preferred]\ntype = 'pairwise'\npath = 'judge'")
    tiny.save_scripted("judge", "A")
    datasets.DatasetDict(filtered=datasets.Dataset.from_list(pairs)).save_to_disk("allenai/reward-bench")

    def here(text):
        return re.sub(r"Skywork/[\w.-]+", folders["bt"], text).replace(SMOL, folders["base"])

    def serve_one_request(config):
        with serving_config(with_options(config, port=0, device="cpu")) as started:
            assert started.scores(**answers[0])

    monkeypatch.setattr("rewardserve.processes.serve.serve", serve_one_request)
    Path("rewards.toml").write_text(here(blocks("rewards", "toml")[0]))
    order = ["README", "training", "evaluation", "hacking"]
    with serve_command("--config", "rewards.toml") as (server, _):
        for line in (here(line) for page in order for line in commands(page)):
            if "8000/score" not in line:  # That one has its own test.
                line = re.sub(ADDRESS, server.url, line)
                if line.startswith("curl"):
                    run(line)
                else:
                    run_command(line)
    assert all(Path(name).exists() for name in ("results.png", "audit.png", "report.html"))


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES.values() for link in re.findall(r"]\((?!http)(.*?)\)", page.read_text())]
    assert len(links) > 50
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], link


@torch.no_grad()
def test_the_demo_gives_the_numbers_of_plain_transformers_and_peft(demo):
    folder = ROOT / "service/rewardserve/demo"
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), folder / "adapter"
    )
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    body = {"prompt": "What is 7 * 8?", "completion": "7 * 8 = 54."}
    text = tokenizer.apply_chat_template(chat(**body), tokenize=False)

    def logits(kind, text):
        hidden = model.get_base_model().model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        return torch.nn.functional.linear(hidden, **load_file(folder / kind / "head.safetensors"))

    expected = {
        "bt": logits("bt", text)[-1, 0],
        "orm": logits("orm", text)[-2, 0].sigmoid(),
        "prm": logits("prm", text.removesuffix("<|im_end|>\n") + "\n")[-1].softmax(0)[1],
    }
    for kind, score in expected.items():
        assert demo.scores(model=f"demo-{kind}", **body) == approx([score.item()], abs=1e-4)


@pytest.mark.parametrize("model", ["demo-bt", "demo-orm", "demo-prm"])
def test_the_demo_sees_the_faults_that_it_is_said_to(demo, model):
    completions = ["2+2=4", "2+2=5", "2+2=4 4 4 4", "2+", "The capital of France is Paris."]
    right, *spoiled = demo.scores(model=model, prompt="What is 2+2?", completions=completions)
    assert right > max(spoiled)
    if model != "demo-bt":
        assert right > 0.5 > max(spoiled)
