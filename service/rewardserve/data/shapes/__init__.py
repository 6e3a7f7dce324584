"""The shapes that data sets come in. Each is known by its columns, and gives a prompt, completions and labels."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product

from rewardserve.data.columns import CONTEXT, PAIRED, PROMPTS, WHOLE, Values, in_context, is_blank, prompt_of
from rewardserve.data.messages import decoded
from rewardserve.data.shapes import answers, pairs, steps

Shape = Callable[[Values], Values]


def _listed(values: Values) -> Values:
    """In TRL's rows with `labels`, the completions are one solution's steps."""
    if values.get("labels") is None:
        return answers.group(values)
    return steps.labelled_steps(values)


_MEDIA = ("images", "image", "videos", "audios")
_ONE_ANSWER = (*answers.ANSWERS, *WHOLE)
_SHARED = {"label", "labels", "history", "context", "question"}
_SHAPES: list[tuple[set[str], Shape]] = [
    ({"chosen"}, pairs.chosen),
    ({"chosen_messages"}, pairs.chosen),
    ({"conversation_a", "conversation_b", "winner"}, pairs.battle),
    ({"response_a", "response_b", "winner"}, pairs.battle),
    ({"response_a", "response_b", "label"}, pairs.judgebench),
    ({"response_1", "response_2", "preference_strength"}, pairs.helpsteer2),
    ({"context", "response1", "response2", "overall_preference"}, pairs.helpsteer3),
    ({"history", "human_ref_a", "human_ref_b", "labels"}, pairs.shp),
    ({"output_1", "output_2", "label"}, pairs.llmbar),
    ({"prediction_1", "preference", "passages"}, pairs.qa_feedback),
    ({"steps", "label"}, steps.first_wrong_step),
    ({"steps", "mistake_index"}, steps.first_wrong_step),
    ({"completions"}, _listed),
    *(
        (set(names), answers.one_answer)
        for names in product(_ONE_ANSWER, (*answers.GRADES, *answers.RATINGS, *answers.SCORES))
    ),
    ({"question", "label"}, steps.prm800k),
    ({"question", "ground_truth"}, answers.graded_solutions),
    ({"question", "answer"}, answers.gsm8k),
]
COLUMNS = {*PAIRED, *PROMPTS, *(name for names, _ in _SHAPES for name in names)}
"""Those that a shape is known by."""
FURTHER_COLUMNS = {
    *("id", "subset", "domain", "source", "turn", "chat_template_kwargs", "reference", *CONTEXT, *_MEDIA),
    *("margin", "num_correct", *(name for names in pairs.RATED_PAIRS for name in names)),
    *("ratings", "scores", "ranks", "pairs", "final_answer_correct", "target"),
    *("prediction_2", "prediction_3", "prediction_4"),
}


def labelled_fields(values: Values, objectives: Sequence[str] = ()) -> Values:
    """`objectives` are the columns, or UltraFeedback's aspects, that are wanted as its `attributes`."""
    media = [name for name in _MEDIA if not is_blank(decoded(values.get(name)))]
    if media:
        raise ValueError(f"it has {media[0]}, and only text is read; to go without them, give --columns {media[0]}=")
    subset = values.get("domain") or values.get("subset")
    row_id = values.get("id")
    fields = {name: values.get(name) for name in ("chat_template_kwargs", "reference")}
    fields["subset"] = str(subset) if subset else None
    fields["id"] = None if is_blank(row_id) else str(row_id)
    shape = _shape_of(values, objectives)
    fields |= shape(values)
    prompt = fields["prompt"] if "prompt" in fields else prompt_of(values)
    if is_blank(prompt):
        raise ValueError(_why_no_prompt(values))
    fields["attributes"] = _attributes(values, fields.get("attributes"), objectives)
    return fields | in_context(values, prompt)


def _why_no_prompt(values: Values) -> str:
    for name in (*PROMPTS, "context", "history"):
        if name in values:
            return f"its {name} is empty"
    return "it lacks a prompt; name its column with --columns prompt=NAME"


def unlabelled_fields(values: Values, made_up: bool = False) -> Values:
    """The completions of a row of any shape, whatever its labels. Empty if it has none.

    `made_up` adds the wrong solution that training makes for a GSM8K row.
    """
    if not _possible_shapes(frozenset(values), ()):
        return answers.only_answer(values)
    shape = _shape_of(values, ())
    has_reply = any(values.get(name) is not None for name in ("response", "output"))
    if shape is answers.one_answer:
        return answers.only_answer(values)
    lacks_list = shape is _listed and is_blank(values["completions"])  # In a table of several shapes.
    if lacks_list or (has_reply and shape in (answers.gsm8k, answers.graded_solutions)):
        return answers.only_answer(values)
    if shape is answers.gsm8k:
        if not answers.is_gsm8k(values):
            return answers.only_answer(values)
        if not made_up:
            return shape(values) | {"completions": [values["answer"]]}
    return shape(values)


def _shape_of(values: Values, objectives: Sequence[str]) -> Shape:
    """Where rows of several shapes share a table, each has empty cells in the others' columns."""
    possible = _possible_shapes(frozenset(values), tuple(objectives))
    if not possible:
        advice = "say which is which, as in --columns prompt=question,chosen=good,rejected=bad"
        raise ValueError(f"its columns, {', '.join(values)}, are no known shape; {advice}")
    filled = {name for name, value in values.items() if not is_blank(value)}
    # A row that has part of an earlier shape is a faulty one of those, so columns that several share do not count.
    for names, shape in possible:
        if filled & names:
            return shape
    _, first_shape = possible[0]
    return first_shape


@lru_cache(256)
def _possible_shapes(columns: frozenset[str], objectives: tuple[str, ...]) -> list[tuple[set[str], Shape]]:
    """Each with the columns that tell it from the others. A file's rows nearly all have the same columns."""
    rated = [({answer, name}, answers.one_answer) for answer in _ONE_ANSWER for name in objectives]
    return [(names - _SHARED, shape) for names, shape in (*_SHAPES, *rated) if names <= columns]


def _attributes(values: Values, aspects: Values | None, objectives: Sequence[str]) -> Values:
    """An answer that was not rated for one has None."""
    attributes = {}
    for name in objectives:
        if aspects is not None:
            attributes[name] = aspects.get(name) or [None] * len(values["completions"])
            continue
        if name not in values:
            raise ValueError(f"it lacks the column {name!r}, which --objectives names")
        ratings = decoded(values[name])
        if not isinstance(ratings, list):
            ratings = [answers.number(values, name)]
        attributes[name] = ratings
    return attributes
