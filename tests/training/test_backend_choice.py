"""Training's path on a GPU. All of it but the kernel and the card's memory runs here on a CPU."""

import logging
from functools import partial

import pytest
import torch
from pytest import approx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForSequenceClassification

from rewardserve.backends.backbone import Backbone
from rewardserve.backends.cuda import varlen
from rewardserve.errors import SetupError
from rewardtrain import backend_choice, memory
from rewardtrain.loop import RewardTrainer
from rewardtrain.objective import Objective
from tests.support import tiny
from tests.support.as_on_gpus import cramped, run_out_of_memory
from tests.support.files import write_rows
from tests.support.flash import stand_in
from tests.support.plain import Plain
from tests.support.servers import serving
from tests.support.training import RATED, ROWS, UNEVEN, history, train, weights

ONE_STEP = {"epochs": 1, "batch_size": 10}


@pytest.fixture
def use_kernel(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rewardtrain")

    def use(kernel=stand_in, compiler=None):
        monkeypatch.setattr(varlen, "has_flash_kernel", lambda *_, **__: True)
        monkeypatch.setattr(varlen, "flash_kernel", lambda: kernel)
        monkeypatch.setattr(backend_choice, "COMPILER", compiler)

    return use


@pytest.fixture
def gradients(monkeypatch):
    """Those of each step that is taken, by name."""
    steps, clip = [], RewardTrainer._clip_grad_norm

    def keep(trainer, model):
        steps.append({name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None})
        return clip(trainer, model)

    monkeypatch.setattr(RewardTrainer, "_clip_grad_norm", keep)
    return steps


@pytest.mark.parametrize("architecture", sorted(set(tiny.PACKED) - {"gemma", "gemma2", "qwen2", "olmo2", "smollm3"}))
def test_a_step_has_plain_transformers_gradient(tmp_path, use_kernel, gradients, caplog, architecture):
    use_kernel()
    plain, rows = Plain(base := tiny.save(tmp_path / "base", architecture)), UNEVEN["bt"][4:7]
    checkpointed = architecture in ("qwen3", "gemma4_text", "qwen3_5_text")
    train(tmp_path, "bt", base, rows, gradient_checkpointing=checkpointed, **ONE_STEP)
    assert f"{'blocks' if architecture == 'gpt_oss' else 'varlen'} path" in caplog.text
    assert "is not used" not in caplog.text
    for row in rows:
        texts = [plain.chat_text(row["prompt"], each) for each in row["completions"]]
        scores = torch.cat([plain.model(torch.tensor([plain.encode(text)])).logits[0] for text in texts])
        better, worse = torch.triu_indices(len(scores), len(scores), 1)
        (-functional.logsigmoid(scores[better] - scores[worse]).mean() / len(rows)).backward()
    expected = {f"backbone.body.{name}": each.grad for name, each in plain.model.base_model.named_parameters()}
    torch.testing.assert_close(
        gradients[0], expected | {"head.weight": plain.model.score.weight.grad}, atol=1e-4, rtol=1e-3
    )


def test_a_model_with_experts_stays_packed_in_bfloat16_and_is_served(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rewardtrain")
    base = tiny.save(tmp_path / "base", "qwen3_5_moe_text", "causal")  # transformers has no classifier for it.
    train(tmp_path, "bt", base, UNEVEN["bt"][4:7], output=tmp_path / "made", bf16=True, **ONE_STEP)
    assert "on the blocks path" in caplog.text
    with serving(tmp_path / "made") as server:
        assert server.scores(prompt="?", completion="a") == approx([Plain(tmp_path / "made").score("?", "a")], abs=1e-4)


@pytest.mark.parametrize("kind", ["orm", "prm"])
def test_the_other_kinds_have_the_gradient_that_blocks_give(tmp_path, folders, use_kernel, gradients, kind):
    train(tmp_path, kind, folders["base"], UNEVEN[kind], output=tmp_path / "blocks", **ONE_STEP)
    use_kernel()
    train(tmp_path, kind, folders["base"], UNEVEN[kind], **ONE_STEP)
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-5, rtol=1e-4)


# torch hides this warning of its own, but not once it is an error.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_checkpointed_lora_layers_are_compiled_once_for_all_sizes(tmp_path, use_kernel, gradients, caplog):
    graphs, calls, counts = [], [], []

    def compiler(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    base = tiny.save(tmp_path / "base", "llama", num_hidden_layers=10)
    options = {"rows": UNEVEN["bt"][:4], "epochs": 1, "batch_size": 1, "lora_rank": 2}
    train(tmp_path, "bt", base, output=tmp_path / "plain", **options)
    torch.compiler.reset()
    use_kernel(lambda *inputs, **more: counts.append((len(graphs), len(calls))) or stand_in(*inputs, **more), compiler)
    train(tmp_path, "bt", base, gradient_checkpointing=True, **options)
    assert "on the compiled varlen path" in caplog.text
    torch.testing.assert_close(gradients[4:], gradients[:4], atol=1e-4, rtol=1e-3)
    # The kernel runs twice for each layer and pass. After the check, compiled code runs between any two calls.
    graph_counts, call_counts = zip(*counts[20:], strict=True)
    assert len(call_counts) == len(set(call_counts)) == 4 * 20 and len(set(graph_counts)) == 1 and len(graphs) <= 10


def lacks_a_gradient_for_keys(q, k, *others, **options):
    return stand_in(q, k.detach() + 0 * k, *others, **options)


@pytest.mark.parametrize(
    ("kernel", "compiler", "chosen", "words"),
    [
        (stand_in, lambda *_: 1 / 0, "varlen", "failed its check"),
        (partial(stand_in, top_left=True), None, "blocks", "off the plain features"),
        (lacks_a_gradient_for_keys, None, "blocks", "off the plain gradients"),
    ],
    ids=["no compiler", "the kernel aligns wrongly", "only its backward is wrong"],
)
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bfloat16"])
def test_the_check_passes_over_a_wrong_path(
    tmp_path, folders, use_kernel, caplog, kernel, compiler, chosen, words, bf16
):
    torch.compiler.reset()
    use_kernel(kernel, compiler)
    first = history(train(tmp_path, "bt", folders["bt"], ROWS["bt"][:1], bf16=bf16, **ONE_STEP))[0]
    assert f"on the {chosen} path" in caplog.text and words in caplog.text
    assert first["chosen"] == approx(Plain(folders["bt"]).score("Question 0?", "It is four"), abs=0.3 if bf16 else 1e-4)


class NoWaiting(TorchDispatchMode):
    """A meta tensor has no values, so reading one raises. This also fails a copy that a GPU's host would wait for."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        result = operation(*arguments, **options)
        from_host = any(torch.is_tensor(each) and each.is_cpu and each.ndim for each in tree_leaves(arguments))
        if from_host and any(torch.is_tensor(each) and each.is_meta for each in tree_leaves(result)):
            assert options.get("non_blocking"), operation
        return result


@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [
        ("bt", UNEVEN["bt"], {"center": 0.1, "ties": True, "length_control": True}),
        ("bt", UNEVEN["bt"], {"loss": "plackett-luce"}),
        ("bt", RATED, {"objectives": "helpfulness=1,verbosity=2"}),
        ("orm", UNEVEN["orm"], {"lm_weight": 1}),
        ("prm", UNEVEN["prm"], {}),
    ],
    ids=["pairs", "plackett-luce", "objectives", "orm", "prm"],
)
def test_a_pass_never_waits_for_the_device(tmp_path, folders, monkeypatch, kind, rows, options):
    def on_meta(trainer, model, *_):
        model.to("meta").backbone.attention = partial(varlen.VarlenAttention.of, varlen.flash_kernel())
        monkeypatch.setattr(type(trainer.accelerator), "device", torch.device("meta"))
        with NoWaiting():
            assert trainer._passes.learn(model, trainer._steps[0]).is_meta
        assert all(weight.grad is not None for weight in model.parameters())
        raise KeyboardInterrupt

    monkeypatch.setattr(RewardTrainer, "training_step", on_meta)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, kind, folders["base"], rows, pass_tokens=100, **options)


def test_a_pass_that_runs_out_of_memory_is_split(tmp_path, folders, monkeypatch, gradients, caplog):
    train(tmp_path, "bt", folders["base"], UNEVEN["bt"], output=tmp_path / "roomy", **ONE_STEP)
    monkeypatch.setattr(Objective, "forward", cramped(Objective.forward))
    train(tmp_path, "bt", folders["base"], UNEVEN["bt"], **ONE_STEP)
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-5, rtol=1e-4)
    assert "so passes now have at most" in caplog.text
    monkeypatch.setattr(Objective, "forward", run_out_of_memory)
    with pytest.raises(SetupError, match=r"the row on line 9 has \d+ tokens, too many"):
        train(tmp_path, "bt", folders["base"], UNEVEN["bt"], output=tmp_path / "none", **ONE_STEP)
    assert "gradient checkpointing is now on" in caplog.text


def test_passes_are_sized_to_the_free_memory(tmp_path, folders, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rewardtrain")
    forward, kept = Objective.forward, []

    def watch(objective, examples):
        storages, own = {}, {weight.untyped_storage().data_ptr() for weight in objective.parameters()}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = forward(objective, examples)
        kept.append(sum(size for place, size in storages.items() if place not in own))
        return result

    monkeypatch.setattr(Objective, "forward", watch)
    rows, state = ROWS["bt"] * 4, 12 * sum(map(torch.numel, weights(folders["bt"]).values()))
    for free, checkpoints in ((6e6, False), (0.8e6, True)):
        monkeypatch.setattr(memory, "free_memory", lambda _, free=free: free)
        kept.clear()
        train(tmp_path, "bt", folders["bt"], rows, epochs=1, batch_size=64, output=tmp_path / str(free))
        assert ("with gradient checkpointing" in caplog.text) == checkpoints
        assert len(kept) > 1 and free / 3 < state + max(kept) < free


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_lora_holds_its_base_in_bfloat16_and_loses_nothing_by_it(tmp_path, monkeypatch, architecture):
    base, held, forward = tiny.save(tmp_path / "base", architecture, "causal", bfloat16=True), {}, Backbone.forward

    def watch(backbone, items):
        held.update({name: each.dtype for name, each in backbone.named_parameters() if each.ndim > 1})
        return forward(backbone, items)

    monkeypatch.setattr(Backbone, "forward", watch)
    held_out = write_rows(
        tmp_path / "v.jsonl", [{"prompt": "Other?", "chosen": "It is four", "rejected": "It is five"}]
    )
    path = train(tmp_path, "bt", base, lora_rank=2, bf16=True, epochs=2, lr=1e-4, validation_data=str(held_out))
    assert {(("lora_" in name), dtype) for name, dtype in held.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    before, after = (AutoModelForSequenceClassification.from_pretrained(each, dtype="auto") for each in (base, path))
    pairs = zip(before.base_model.named_parameters(), after.base_model.parameters(), strict=True)
    changes = [new - old for (name, old), new in pairs if "proj.weight" in name]
    # So small a change would mostly be rounded away in bfloat16.
    assert all((change != 0).float().mean() > 0.9 and change.abs().max() < 1e-3 for change in changes) and changes
    with serving(path) as server:
        assert server.scores(prompt="Other?", completion="It is four") == approx(
            [history(path)[-2]["eval_chosen"]], abs=0.05
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "gradient_checkpointing": True}], ids=["full", "lora"])
@pytest.mark.parametrize("kind", UNEVEN)
def test_a_gpu_takes_the_fast_path_to_the_cpus_loss(tmp_path, folders, caplog, kind, options):
    caplog.set_level(logging.INFO, "rewardtrain")
    torch.compiler.reset()
    runs = (
        train(tmp_path, kind, folders[kind], UNEVEN[kind], cpu=cpu, output=tmp_path / str(cpu), **ONE_STEP | options)
        for cpu in (True, False)
    )
    on_cpu, on_gpu = (history(path)[0] for path in runs)
    assert "on the compiled varlen path" in caplog.text and on_gpu["loss"] == approx(on_cpu["loss"], rel=0.1)
