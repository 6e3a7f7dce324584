"""The README and the docs: their commands, requests, configs and links, and the demo that they show."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import datasets
import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import rewardserve
from rewardserve.config import Config
from rewardserve.processes.private import with_options
from rewardserve.rewards.loading import read_settings
from tests.support import tiny
from tests.support.judge_prompts import save_prompts
from tests.support.paths import ROOT
from tests.support.plain import chat
from tests.support.servers import metric, serve_command, serving, serving_config
from tests.support.texts import SMOL

PAGES = {page.stem: page for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    """Ours, but for a synopsis, and for Ray, which the stress checks run."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if re.match(r"(?!.*(\[options]|--replicas))(reward|curl|python examples/)", line)]


def run(line, **options):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    line = re.sub("^curl", "curl --fail-with-body", line)
    done = subprocess.run(shlex.split(line), env=env, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_here(line, monkeypatch):
    """A process of its own would spend most of its time on imports."""
    monkeypatch.setattr(sys, "argv", words := shlex.split(line))
    try:
        import_module(f"{words[0]}.cli").main()
    except SystemExit as ended:
        assert not ended.code, line


@pytest.fixture(scope="module")
def demo():
    with serve_command("demo") as (server, _):
        yield server


def test_the_readme_request_gets_the_readme_reply(demo):
    [curl] = (line for line in commands("README") if line.startswith("curl"))
    reply, shown = json.loads(run(curl.replace("localhost:8000", demo.url))), json.loads(blocks("README", "json")[0])
    # The fingerprint covers the libraries' versions, so a reader's is another.
    assert reply == shown | {"scores": approx(shown["scores"], abs=1e-3), "fingerprint": reply["fingerprint"]}


def test_the_api_pages_requests_are_served(demo):
    block = blocks("api", "json")[0]
    assert [demo.ask(**json.loads(line))["kind"] for line in block.splitlines()] == ["bt", "bt", "prm"]


def test_the_clients_example_runs(demo):
    code = blocks("trainers", "python")[-1]
    exec(code.replace("http://127.0.0.1:8000", demo.url), scope := {})
    assert len(scope["result"].advantages) == 2 and len(scope["many"].scores) == 3


def test_every_config_that_is_shown_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_prompts()
    configs = [*(block for page in PAGES for block in blocks(page, "toml")), (ROOT / "examples/grpo.toml").read_text()]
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
    Path("rows.csv").write_text("prompt,completion\n2+2?,4")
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
    order = ["README", "training", "evaluation", "serving", "trainers", "operations", "hacking"]
    assert {*order, "choosing"} == set(filter(commands, PAGES))
    with serve_command("--config", "rewards.toml") as (server, _):
        for line in (here(line) for page in order for line in commands(page)):
            if "8000/score" not in line:  # That one has its own test.
                line = re.sub(r"(http://127.0.0.1|localhost):8000", server.url, line)
                if line.startswith("curl"):
                    run(line)
                else:
                    run_here(line, monkeypatch)
    assert all(Path(name).exists() for name in ("results.png", "audit.png", "report.html", "dpo.jsonl"))
    assert len(Path("scored.jsonl").read_text().splitlines()) == len(answers)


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
def test_each_head_gives_its_own_numbers_on_plain_hidden_states(demo):
    backbone, tokenizer = AutoModel.from_pretrained(SMOL, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOL)
    body = {"prompt": "What is 7 * 8?", "completion": "7 * 8 = 56."}
    text = tokenizer.apply_chat_template(chat(**body), tokenize=False)

    def logits(kind, text):
        hidden = backbone(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        head = load_file(Path(rewardserve.__file__).parent / "demo" / kind / "head.safetensors")
        return torch.nn.functional.linear(hidden, **head)

    expected = {
        "bt": logits("bt", text)[-1, 0],
        "orm": logits("orm", text)[-2, 0].sigmoid(),
        "prm": 1 - logits("prm", text.removesuffix("<|im_end|>\n") + "\n")[-1].softmax(0)[0],
    }
    for kind, score in expected.items():
        assert demo.scores(model=f"demo-{kind}", **body) == approx([score.item()], abs=1e-4)
