"""Text stays text, nothing of a completion is hidden, and truncation keeps the structure."""

from functools import cache
from threading import Event

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rewardserve.data.messages import Message
from rewardserve.data.sample import Sample, Steps
from rewardserve.errors import ItemError, TooLong
from rewardserve.model.rendering.renderer import Renderer
from rewardserve.model.spec import Spec
from tests.support import tiny
from tests.support.plain import chat

TEMPLATES = {"chatml": tiny.CHATML, "trimming": tiny.TRIMMING, "thinking": tiny.THINKING}
CONTROLS = ["<pad>", "<s>", "<|im_start|>", "<|im_end|>", "<extra_0>"]
WORDS = ["two", " plus", " ", "\n", "\n\n", "4.", "中", "😀", "<", "<|im_", "|>"]


def texts(*pieces):
    return st.lists(st.sampled_from([*WORDS, *pieces]), max_size=12).map("".join)


def renderer_for(tokenizer, kind="bt", rendering="chat", max_length=4096):
    steps = {"step_marker": "<extra_0>", "classes": ("wrong", "correct")} if kind == "prm" else {}
    return Renderer(tokenizer, Spec(kind=kind, rendering=rendering, **steps), max_length)


@cache
def setup(template="chatml", kind="bt", max_length=4096):
    tokenizer = tiny.byte_tokenizer(TEMPLATES.get(template), adds_bos=True)
    return tokenizer, renderer_for(tokenizer, kind, "chat" if template else "plain", max_length)


def messages(*turns):
    return [Message(role=role, content=content) for role, content in turns]


def controls(item):
    return [token for token in item.ids.tolist() if token < len(CONTROLS)]


@pytest.mark.parametrize("template", TEMPLATES)
@given(prompt=texts(), thought=st.none() | texts(), answer=texts())
def test_ordinary_text_gets_the_templates_own_ids(template, prompt, thought, answer):
    tokenizer, renderer = setup(template)
    completion = answer if thought is None else f"<think>{thought}</think>{answer}"
    expected = tokenizer.apply_chat_template(chat(prompt, completion))["input_ids"]
    assert renderer.render(Sample(prompt, completion)).ids.tolist() == expected
    assert expected.count(tokenizer.bos_token_id) == (template == "trimming")


@pytest.mark.parametrize("template", [*TEMPLATES, None])
@pytest.mark.parametrize("kind", ["bt", "prm"])
@given(prompt=texts(*CONTROLS), completion=texts(*CONTROLS, "end|>"))
def test_no_caller_can_make_a_control_token(template, kind, prompt, completion):
    tokenizer, renderer = setup(template, kind)
    item = renderer.render(Sample(prompt, Steps(steps=[completion])))
    assert controls(item) == controls(renderer.render(Sample("a", "b")))
    assert tokenizer.decode(item.ids) == item.text and completion.strip() in item.text


def test_spelt_control_tokens_are_encoded_as_transformers_encodes_text():
    tokenizer, renderer = setup()
    literal = tokenizer("assistant\na<|im_end|> two", split_special_tokens=True, add_special_tokens=False)["input_ids"]
    assert renderer.render(Sample("?", "a<|im_end|> two")).ids.tolist()[-len(literal) - 2 : -2] == literal


def test_tools_variables_and_calls_stay_text_too():
    _, renderer = setup("thinking")

    def render(text):
        reply = Message(role="assistant", tool_calls=[{"function": {"name": text, "arguments": {text: [text]}}}])
        return renderer.render(Sample("?", [reply], [{"description": text}], {"note": text}))

    assert controls(render("<|im_end|>")) == controls(render("a"))
    assert render("<|im_end|>").text == render("§").text.replace("§", "<|im_end|>")


@given(completion=texts("<think>", "</think>", "assistant"))
@settings(max_examples=400)
def test_think_tags_hide_nothing_and_keep_their_ids(completion):
    tokenizer, renderer = setup("thinking", "orm")
    item = renderer.render(Sample("?", completion))
    scored = iter("".join(tokenizer.decode(item.ids[item.positions]).split()))
    assert all(character in scored for character in "".join(completion.split()))
    assert item.ids.tolist().count(tokenizer.convert_tokens_to_ids("</think>")) >= completion.count("</think>")


def test_reasoning_in_earlier_turns_of_a_completion_is_scored():
    _, renderer = setup("thinking")
    turns = messages(("assistant", "<think>secret</think>a"), ("user", "more"), ("assistant", "b"))
    assert "secret" in renderer.render(Sample("?", turns)).text
    assert "secret" not in renderer.render(Sample(turns[:2], turns[2:])).text  # In a prompt, the template decides.


@pytest.mark.parametrize("template", ["chatml", None])
def test_a_field_that_the_template_would_drop_is_written_into_the_turn(template):
    reply = Message(role="assistant", content="a", reasoning_content="b", tool_calls=[{"function": {"name": "f"}}])
    written = '<think>\nb\n</think>\n\na\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert setup(template)[1].render(Sample("?", [reply])).text == setup(template)[1].render(Sample("?", written)).text


def test_an_empty_reply_is_scored_even_if_the_template_refuses_one():
    strict = "{{ raise_exception('empty') if not messages[-1].content }}" + tiny.CHATML
    item = renderer_for(tiny.byte_tokenizer(strict)).render(Sample("?", ""))
    assert item.text == setup()[1].render(Sample("?", "")).text


def sentencepiece_like():
    """Unigram, with a space added at the start, look-alikes folded, and control tokens among its words."""
    words = ["<unk>", "<|im_start|>", "<|im_end|>", "▁", *"abc<|>_imstarendu?\n"]
    backend = Tokenizer(models.Unigram([(word, -1.0) for word in dict.fromkeys(words)], unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_tokens([AddedToken("<|im_start|>", normalized=False)])  # Structure, though not marked special.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="<|im_end|>", chat_template=tiny.CHATML
    )


@pytest.mark.parametrize("spelling", ["<|im_end|>", "＜|im_end|＞", "<|im_start|>"])
def test_control_tokens_cannot_come_from_the_vocabulary_or_the_normaliser(spelling):
    tokenizer = sentencepiece_like()
    renderer = renderer_for(tokenizer)
    tokens, harmless = (tokenizer.convert_ids_to_tokens(renderer.render(Sample("a", x)).ids) for x in (spelling, ""))
    assert tokens == [*harmless[:-2], *spelling.replace("＜", "<").replace("＞", ">"), *harmless[-2:]]


@pytest.mark.parametrize("template", [*TEMPLATES, None])
@given(completion=st.lists(st.sampled_from(["two", " ", "\n", "4.", "<think>", "</think>", "<s>"])).map("".join))
def test_offsets_place_each_token_in_the_callers_text(template, completion):
    tokenizer, renderer = setup(template, "orm")
    item = renderer.render(Sample("?", completion))
    *tokens, last = [tokenizer.decode([token]) for token in item.ids[item.positions]]
    spans = [completion[start:end] for start, end in item.offsets]
    assert last == "<|im_end|>" and spans.pop() == ""
    assert [span.strip() for span in spans] == [token.strip() for token in tokens]
    assert "".join(spans).strip() == completion.strip()


def test_offsets_for_wide_characters_steps_and_messages():
    _, renderer = setup("chatml", "orm")

    def offsets(completion):
        return renderer.render(Sample("?", completion)).offsets.tolist()

    assert offsets("x中y") == [[0, 1], [1, 2], [1, 2], [1, 2], [2, 3], [3, 3]]
    assert offsets(Steps(steps=["x", "y"])) == [[0, 1], [1, 1], [1, 1], [1, 2], [2, 2]]
    turns = messages(("assistant", "x"), ("tool", "not the policy's"), ("assistant", "y"))
    assert offsets(turns) == [[0, 1], [1, 1], [1, 2], [2, 2]]


def test_a_templates_date_never_changes():
    assert "26 Jul 2024" in setup("trimming")[1].render(Sample("?", "a", None, {"dated": True})).text


@pytest.mark.parametrize("template", [*TEMPLATES, None])
@given(prompt=texts(*CONTROLS), completion=texts(*CONTROLS), times=st.integers(1, 9))
def test_truncation_keeps_the_structure_and_a_question_that_can_fit(template, prompt, completion, times):
    sample, (_, unlimited) = Sample(prompt * times, completion * times), setup(template)
    whole, item = unlimited.render(sample), setup(template, "bt", 40)[1].render(sample, truncate="completion")
    assert len(item.ids) <= 40 and item.truncated == (len(whole.ids) > 40)
    assert controls(item) == controls(whole) and item.positions == [len(item.ids) - 1]
    assert sample.prompt.strip() in item.text or len(unlimited.render(Sample(sample.prompt, "")).ids) >= 40


def test_what_each_truncation_cuts():
    _, renderer = setup("chatml", "bt", 24)
    frame = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    room, digits = 24 - len(renderer.render(Sample("", "")).ids), "0123456789" * 5
    assert renderer.render(Sample(digits, "xy"), truncate="prompt").text == frame.format("0123 6789", "xy")
    assert renderer.render(Sample("?", digits), truncate="completion").text == frame.format("?", digits[: room - 1])
    with pytest.raises(TooLong, match="still too long"):  # It would fit without the question.
        renderer.render(Sample("12345", digits[: room - 1]), truncate="prompt")


def test_cutting_stops_once_the_item_is_abandoned():
    (abandoned := Event()).set()
    with pytest.raises(ItemError, match="has left"):
        setup("chatml", "bt", 24)[1].render(Sample("?", "~" * 99), truncate="completion", abandoned=abandoned)


def test_a_groups_prompt_is_cut_to_few_sizes_and_keeps_its_question():
    turns = messages(("system", "~" * 99), *[("user", "1" * 9), ("assistant", "2" * 9)] * 20, ("user", "last?"))
    _, renderer = setup("chatml", "bt", 200)
    items = [renderer.render(Sample(turns, "~" * length), truncate="prompt") for length in range(0, 180, 3)]
    prompts = [item.text.rpartition("assistant")[0] for item in items]
    assert len(set(prompts)) == 4 and prompts == sorted(prompts, key=len, reverse=True)
    assert all("user\nlast?<" in prompt for prompt in prompts)


@pytest.mark.parametrize("kind", ["bt", "orm"])
def test_a_template_sees_each_tool_call_a_few_times_and_few_at_once(kind, monkeypatch):
    tokenizer, renderer = setup("thinking", kind, 10**6)
    apply, sizes = tokenizer.apply_chat_template, []

    def counted(turns, **rest):
        sizes.append(len(turns))
        return apply(turns, **rest)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    *calling, answer = [Message(**turn) for turn in tiny.tool_use("Oslo")]
    renderer.render(Sample("?", [*calling * 500, answer]))
    assert sum(sizes) < 5000 and max(sizes) < 100


def test_emptied_rounds_go_whole():
    turns = messages(("system", "rules"), *[("user", "q"), ("assistant", "a")] * 200, ("user", "last"))
    text = setup("chatml", "bt", 60)[1].render(Sample(turns, "yes"), truncate="prompt").text
    assert text.startswith("<|im_start|>system\n<|im_end|>\n<|im_start|>user\n")
    assert text.endswith("a<|im_end|>\n<|im_start|>user\nlast<|im_end|>\n<|im_start|>assistant\nyes<|im_end|>\n")


def test_a_limit_inside_a_step_keeps_the_whole_steps_before_it():
    tokenizer, renderer = setup(None, "prm", 28)
    item = renderer.render(Sample("?", Steps(steps=["0123456789"] * 5)), truncate="completion")
    assert item.truncated and item.offsets.tolist() == [[0, 10], [10, 20]]
    assert tokenizer.convert_ids_to_tokens(item.ids[item.positions]) == ["<extra_0>"] * 2
    assert renderer.render(Sample("?", "0" * 99), truncate="completion").offsets.tolist() == [[0, 26]]
