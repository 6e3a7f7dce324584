"""The losses by hand, and that how a run is carried out does not change what it learns."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from benchmarks.server import free_port
from rewardserve.errors import SetupError
from rewardserve.processes.serve import load_here
from rewardtrain import losses
from rewardtrain.loop import RewardTrainer
from rewardtrain.objective import Objective
from tests.support import tiny
from tests.support.files import write_rows
from tests.support.plain import Plain
from tests.support.servers import configure, serving
from tests.support.training import RATED, ROWS, UNEVEN, history, softplus, train, weights


def pairs(*sides, margin=0.0):
    better, worse = torch.tensor(sides).T
    return losses.Pairs(better, worse, torch.full([len(sides)], 1 / len(sides)), torch.full([len(sides)], margin))


def test_ranking_losses_by_hand():
    rewards, order = torch.tensor([4.0, 2.0, 1.0]).log(), pairs((0, 1), (0, 2), (1, 2))
    assert losses.all_pairs(rewards, order).item() == approx(-math.log(4 / 6 * 4 / 5 * 2 / 3) / 3)
    assert losses.plackett_luce(rewards, order).item() == approx(-math.log(4 / 7 * 2 / 3))
    assert losses.plackett_luce(rewards, pairs((0, 2), (1, 2))).item() == approx(-math.log(4 / 5 * 2 / 3))
    for loss in (losses.all_pairs, losses.plackett_luce):
        assert loss(torch.tensor([2.0, 0.5]), pairs((0, 1), margin=0.25)).item() == approx(softplus(-1.25))
        far_off = torch.tensor([-500.0, 500.0], requires_grad=True)
        loss(far_off, pairs((0, 1))).backward()
        assert far_off.grad.tolist() == [-1, 1]


def test_token_and_step_losses_by_hand():
    assert losses.outcome(torch.tensor([3.0, 3.0]).log(), torch.tensor([1.0, 0.0])).item() == approx(-math.log(3 / 16))
    soft = losses.cross_entropy(torch.tensor([[1.0, 3.0]]).log(), torch.tensor([[0.2, 0.8]]))
    assert soft.item() == approx(-0.2 * math.log(0.25) - 0.8 * math.log(0.75))


def test_margins_reach_their_own_pairs_and_the_head_is_kept(tmp_path, folders):
    rows = [
        {"prompt": "?" * n, "chosen": "a", "rejected": "b", "margin": m} for n, m in enumerate([0.5, None, 2], start=1)
    ]
    rows.append({"prompt": "!", "chosen": "a", "rejected": "b", "chosen-rating": 5, "rejected-rating": 1})
    path = train(tmp_path, "bt", folders["bt"], rows, epochs=1, rating_margin=0.25, center=0.1)
    scores = [[Plain(folders["bt"]).score(row["prompt"], side) for side in "ab"] for row in rows]
    terms = [softplus(b - a + m) + 0.1 * (a * a + b * b) / 2 for (a, b), m in zip(scores, [0.5, 0, 2, 1], strict=True)]
    chosen, rejected = torch.tensor(scores).mean(0).tolist()
    expected = {"loss": sum(terms) / 4, "chosen": chosen, "rejected": rejected, "margin": chosen - rejected}
    expected["accuracy"] = sum(a > b for a, b in scores) / 4
    assert {name: history(path)[0][name] for name in expected} == approx(expected, abs=1e-4)


def test_a_zero_head_ties_and_a_tie_is_no_win(tmp_path, folders):
    first = history(train(tmp_path, "bt", folders["base"], freeze_backbone=True, epochs=0.5))[0]
    assert (first["accuracy"], first["ties"], first["loss"]) == (0, 1, approx(math.log(2)))


@pytest.mark.parametrize("tied", [True, False])
def test_the_joint_language_loss_is_the_models_own_on_the_completion(tmp_path, tied):
    base = tiny.save(tmp_path / "base", head="causal", tie_word_embeddings=tied)
    rows = [{"prompt": "?", "completion": "~~", "label": True}]
    without, joint = (
        history(train(tmp_path, "orm", base, rows, epochs=1, lm_weight=weight, output=tmp_path / str(weight)))[0][
            "loss"
        ]
        for weight in (0, 0.5)
    )
    ids = torch.tensor(Plain(base).encode(Plain(base).chat_text("?", "~~")))
    logits = AutoModelForCausalLM.from_pretrained(base)(ids[None]).logits[0]
    assert joint - without == approx(0.5 * functional.cross_entropy(logits[-5:-2], ids[-4:-1]).item(), abs=1e-4)


@pytest.mark.parametrize("kind", UNEVEN)
def test_passes_of_any_size_and_checkpointing_give_one_batchs_gradient(tmp_path, folders, monkeypatch, kind):
    gradients, log = [], RewardTrainer._clip_grad_norm

    def keep(trainer, model):
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        return log(trainer, model)

    monkeypatch.setattr(RewardTrainer, "_clip_grad_norm", keep)
    for tokens in (9999, 1, 70):
        options = {"pass_tokens": tokens, "gradient_checkpointing": tokens == 70, "output": tmp_path / str(tokens)}
        train(tmp_path, kind, folders["base"], UNEVEN[kind], epochs=1, batch_size=10, **options)
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"freeze_backbone": True}], ids=["full", "lora", "frozen"])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, folders, monkeypatch, options):
    options = options | {"rows": UNEVEN["orm"], "epochs": 3, "batch_size": 4, "save_steps": 2, "pass_tokens": 40}
    unbroken = Path(train(tmp_path, "orm", folders["base"], output=tmp_path / "unbroken", **options))
    compute, steps = RewardTrainer.training_step, set()

    def interrupt(trainer, *arguments, **keywords):
        if trainer.state.global_step == 5 and not steps:
            steps.add(5)
            raise KeyboardInterrupt
        steps.update([trainer.state.global_step] if steps else [])
        return compute(trainer, *arguments, **keywords)

    monkeypatch.setattr(RewardTrainer, "training_step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, "orm", folders["base"], **options)
    (tmp_path / "orm.unfinished/checkpoint-6").mkdir()  # One that was never finished.
    with pytest.raises(SetupError, match="with another lr"):
        train(tmp_path, "orm", folders["base"], lr=1, **options)
    resumed = Path(train(tmp_path, "orm", folders["base"], **options))
    [name] = (file.name for file in unbroken.glob("*.safetensors"))
    torch.testing.assert_close(load_file(resumed / name), load_file(unbroken / name), atol=0, rtol=0)
    assert steps == {4, 5, 6, 7, 8} and not (tmp_path / "orm.unfinished").exists()


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_learn_what_one_does(tmp_path, folders, sharded):
    options = {"epochs": 2, "batch_size": 5, "lr": 1e-3, "validation": 0.3, "save_steps": 2}
    one = train(tmp_path, "prm", folders["base"], UNEVEN["prm"], **options)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command += ["--master-port", str(free_port()), "-m", "tests.support.as_on_gpus"]
    command += [
        "prm",
        "--cpu",
        *["--fsdp", "--gradient-checkpointing", "--pass-tokens=1"] * sharded,
        "--model",
        folders["base"],
    ]
    command += ["--data", tmp_path / "prm.jsonl", "--output", (two := tmp_path / "two")]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    on_loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=on_loopback, timeout=200)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("exit handlers ran") == done.stderr.count("on the compiled varlen path") == 2
    assert ("ran out of memory" in done.stderr) != sharded
    torch.testing.assert_close(weights(two), weights(one), atol=1e-4, rtol=0)
    assert history(two)[-2]["eval_loss"] == approx(history(one)[-2]["eval_loss"], abs=1e-4)


def test_lora_is_saved_merged_and_served_as_it_was_trained(tmp_path, folders):
    held_out = [{"prompt": "Other?", "chosen": "It is four", "rejected": "It is five"}]
    path = train(
        tmp_path,
        "bt",
        folders["base"],
        plotted=True,
        lora_rank=4,
        validation_data=str(write_rows(tmp_path / "v.jsonl", held_out)),
    )
    with serving(path) as server:
        scores = server.scores(prompt="Other?", completions=["It is four", "It is five"])
    last = history(path)[-2]
    assert scores == approx([last["eval_chosen"], last["eval_rejected"]], abs=1e-4) and last["eval_margin"] > 1
    before, after = weights(folders["base"]), weights(path)
    changed = {name.split(".")[-2] for name in after.keys() & before.keys() if not after[name].equal(before[name])}
    assert changed == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    card = (Path(path) / "README.md").read_text()
    assert "| accuracy | 1.000 | 1.000 |" in card and str(tmp_path) not in card and (Path(path) / "curves.png").exists()


def test_a_frozen_head_can_go_on_as_a_whole_model(tmp_path, folders):
    head = train(tmp_path, "bt", folders["base"], freeze_backbone=True)
    whole = train(tmp_path, "bt", head, epochs=1, lr=1e-12, output=tmp_path / "whole")
    with serving({"head": head, "whole": whole}) as server:
        before, after = (server.scores(model=name, prompt="?", completion="a") for name in ("head", "whole"))
    assert after == approx(before, abs=1e-4) and before != [0]


def test_flipped_labels_teach_the_opposite_and_bf16_learns(tmp_path, folders, monkeypatch):
    seen, forward = set(), Objective.forward

    def watch(objective, examples):
        objective.backbone.body.layers[0].mlp.register_forward_hook(lambda *call: seen.add(call[2].dtype))
        return forward(objective, examples)

    monkeypatch.setattr(Objective, "forward", watch)
    rows = ROWS["bt"] * 2
    last = history(train(tmp_path, "bt", folders["base"], rows, flip_labels=1, bf16=True, validation=0.3, epochs=3))[
        -3:-1
    ]
    assert (last[0]["accuracy"], last[1]["eval_accuracy"], seen) == (1, 0, {torch.bfloat16})


def test_a_setting_of_another_kind_is_refused(tmp_path, folders):
    with pytest.raises(SetupError, match="--margin is for a bt"):
        train(tmp_path, "orm", folders["base"], margin=1)


def plain_scores(folder, rows):
    return [[Plain(folder).score(row["prompt"], each) for each in row["completions"]] for row in rows]


def test_a_tie_is_half_a_win_for_each_side(tmp_path, folders):
    rows = [{"prompt": "?", "completions": list("abc"), "ratings": [2, 2, 1]}]
    rows.append({"prompt": "!", "completions": list("ab"), "ratings": [3, 3]})
    (a, b, c), (d, e) = plain_scores(folders["bt"], rows)
    decided = softplus(c - a + 1) + softplus(c - b + 1)
    tied = [(softplus(x - y) + softplus(y - x)) / 2 for x, y in ((a, b), (d, e))]
    for ties, loss in ((False, decided / 2), (True, ((decided + tied[0]) / 3 + tied[1]) / 2)):
        path = train(tmp_path, "bt", folders["bt"], rows, epochs=1, ties=ties, margin=1, output=tmp_path / str(ties))
        assert history(path)[0]["loss"] == approx(loss, abs=1e-4)
        assert history(path)[0]["accuracy"] == ((a > c) + (b > c)) / 2


def test_length_control_leaves_what_length_explains_unlearnt(tmp_path, folders):
    # The longer answer wins three times in four, and whichever says "four" always does.
    short, long = "a", "a dog is a dog"
    sides = [(long, short)] * 3 + [(short, long), ("four", "five")]
    rows = [{"prompt": "?", "chosen": good, "rejected": bad} for good, bad in sides]
    options = {"freeze_backbone": True, "epochs": 150, "lr": 0.02}
    paths = {
        name: train(
            tmp_path, "bt", folders["base"], rows, length_control=name == "on", output=tmp_path / name, **options
        )
        for name in ("off", "on")
    }
    assert history(paths["on"])[0]["loss"] < (3 * math.log(4 / 3) + math.log(4) + math.log(2)) / 5 + 1e-3
    with serving(paths) as server:
        for name, for_length in (("off", math.log(3)), ("on", 0)):
            a, b, four, five = server.scores(model=name, prompt="?", completions=[long, short, "four", "five"])
            assert a - b == approx(for_length, abs=0.1) and four > five + 2


@pytest.mark.parametrize("frozen", [False, True], ids=["whole", "frozen"])
def test_objectives_are_learnt_served_and_weighed_again(tmp_path, folders, frozen):
    options = {"objectives": "helpfulness=1,verbosity=-0.5", "freeze_backbone": frozen}
    path = train(
        tmp_path, "bt", folders["base"], RATED, epochs=200 if frozen else 60, lr=0.05 if frozen else 0.01, **options
    )
    with serving({"own": path, "again": {"path": path, "objectives": {"verbosity": 2}}}) as server:
        own, again = (server.ask(model=name, prompt="?", completions=["four", "five"]) for name in ("own", "again"))
        assert [server.models()[name]["objective_weights"] for name in ("own", "again")] == [[1, -0.5], [0, 2]]
    four, five = (detail["objectives"] for detail in own["details"])
    assert four == approx({"helpfulness": 4, "verbosity": 1}, abs=0.3)
    assert five == approx({"helpfulness": 1, "verbosity": 3}, abs=0.3)
    assert own["scores"] == approx([each["helpfulness"] - each["verbosity"] / 2 for each in (four, five)], abs=1e-5)
    assert again["scores"] == approx([2 * four["verbosity"], 2 * five["verbosity"]], abs=1e-4)
    if frozen:  # Its head starts at zero.
        assert history(path)[0]["loss"] < ((16 + 1 + 1 + 9) / 4 + 4) / 2
        with pytest.raises(SetupError, match="has no 'length'; it has helpfulness, verbosity"):
            load_here(configure({"a": {"path": path, "objectives": {"length": 1}}}))
        return
    plain = Plain(path)
    said = [plain.logits(plain.encode(plain.chat_text(row["prompt"], row["response"]))).flatten() for row in RATED]
    assert list(four.values()) == approx(said[0].tolist(), abs=1e-4)
    # It goes on with its head. UltraFeedback has the ratings inside its completions.
    rated = [("four", "1", "5"), ("five", "2", "N/A")]
    answers = [
        {"response": x, "annotations": {"helpfulness": {"Rating": h}, "verbosity": {"Rating": v}}} for x, h, v in rated
    ]
    rows = [{"instruction": "?", "completions": answers}]
    first = history(train(tmp_path, "bt", path, rows, epochs=1, output=tmp_path / "more", **options))[0]
    with pytest.raises(SetupError, match="has a rating for 'honesty'"):
        train(tmp_path, "bt", path, rows, objectives="helpfulness=1,honesty=1", output=tmp_path / "none")
    errors = torch.stack([said[0][0] - 1, said[0][1] - 5, said[2][0] - 2])
    assert first["loss"] == approx(errors.square().mean().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"objectives": "helpfulnes=1"}, "line 1, 2, 3: it lacks the column 'helpfulnes'"),
        ({"objectives": "response=1"}, "response: should be a number"),
        ({"objectives": "verbosity=1", "margin": 1}, "--margin is for preferences"),
        ({"ties": True, "loss": "plackett-luce"}, "are for --loss pairs"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, folders, options, words):
    with pytest.raises(SetupError, match=words):
        train(tmp_path, "bt", folders["base"], RATED, **options)
