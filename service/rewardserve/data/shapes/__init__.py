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
    return (answers.group if values.get("labels") is None else steps.labelled_steps)(values)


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
    if media := [name for name in _MEDIA if not is_blank(decoded(values.get(name)))]:
        raise ValueError(f"it has {media[0]}, and only text is read; to go without them, give --columns {media[0]}=")
    subset, row_id = values.get("domain") or values.get("subset"), values.get("id")
    fields = {name: values.get(name) for name in ("chat_template_kwargs", "reference")}
    fields |= {"subset": str(subset) if subset else None, "id": None if is_blank(row_id) else str(row_id)}
    fields |= _shape_of(values, objectives)(values)
    if is_blank(prompt := fields["prompt"] if "prompt" in fields else prompt_of(values)):
        empty = [f"its {name} is empty" for name in (*PROMPTS, "context", "history") if name in values]
        raise ValueError(empty[0] if empty else "it lacks a prompt; name its column with --columns prompt=NAME")
    fields["attributes"] = _attributes(values, fields.get("attributes"), objectives)
    return fields | in_context(values, prompt)


def unlabelled_fields(values: Values, made_up: bool = False) -> Values:
    """The completions of a row of any shape, whatever its labels. Empty if it has none.

    `made_up` adds the wrong solution that training makes for a GSM8K row.
    """
    shape = _shape_of(values, ()) if _possible_shapes(frozenset(values), ()) else None
    has_reply = any(values.get(name) is not None for name in ("response", "output"))
    if shape is None or shape is answers.one_answer:
        return answers.only_answer(values)
    lacks_list = shape is _listed and is_blank(values["completions"])  # In a table of several shapes.
    if lacks_list or (has_reply and shape in (answers.gsm8k, answers.graded_solutions)):
        return answers.only_answer(values)
    if shape is answers.gsm8k:
        if not answers.is_gsm8k(values):
            return answers.only_answer(values)
        fields = shape(values)
        return fields if made_up else fields | {"completions": [values["answer"]]}
    return shape(values)


def _shape_of(values: Values, objectives: Sequence[str]) -> Shape:
    """Where rows of several shapes share a table, each has empty cells in the others' columns."""
    if not (possible := _possible_shapes(frozenset(values), tuple(objectives))):
        advice = "say which is which, as in --columns prompt=question,chosen=good,rejected=bad"
        raise ValueError(f"its columns, {', '.join(values)}, are no known shape; {advice}")
    filled = {name for name, value in values.items() if not is_blank(value)}
    # A row that has part of an earlier shape is a faulty one of those, so columns that several share do not count.
    return next((shape for names, shape in possible if filled & names), possible[0][1])


@lru_cache(256)
def _possible_shapes(columns: frozenset[str], objectives: tuple[str, ...]) -> list[tuple[set[str], Shape]]:
    """Each with the columns that tell it from the others. A file's rows nearly all have the same columns."""
    rated = [({answer, name}, answers.one_answer) for answer in _ONE_ANSWER for name in objectives]
    return [(names - _SHARED, shape) for names, shape in (*_SHAPES, *rated) if names <= columns]


def _attributes(values: Values, aspects: Values | None, objectives: Sequence[str]) -> Values:
    """An answer that was not rated for one has None."""
    found = {}
    for name in objectives:
        if aspects is not None:
            found[name] = aspects.get(name) or [None] * len(values["completions"])
        elif name not in values:
            raise ValueError(f"it lacks the column {name!r}, which --objectives names")
        else:
            found[name] = given if isinstance(given := decoded(values[name]), list) else [answers.number(values, name)]
    return found
