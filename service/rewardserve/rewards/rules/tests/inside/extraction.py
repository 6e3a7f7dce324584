"""The solution in a reply, found as a person would find it."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterator

_TAGGED = re.compile(r"<(answer|code|solution)>((?:(?!<\1>).)*?)(?:</\1>|\Z)", re.DOTALL)
_FENCE_MARKS = r"(?:`{3,}|^[ \t]*~{3,})[ \t]*"
_PYTHON_LABEL = (
    r"(?P<python>(?i:python3?|py3?))(?:[ \t]*(?:(?:title|\{)[^\n]{0,500})?\r?\n|[ \t]+|(?=def |class |import |from ))"
)
_OTHER_LABEL = r"(?P<other>[\w+#-]+)[ \t]*\r?\n"
_FENCE = re.compile(f"{_FENCE_MARKS}(?:{_PYTHON_LABEL}|{_OTHER_LABEL})?", re.MULTILINE)
_CODE_LINE = re.compile(
    r"^(?:(?:async def|def|class|import|from|for|while|if|try|with)\b|@|[\w, ]+ ?=|[\w.]+\()", re.MULTILINE
)
_READS_INPUT = re.compile(r"\binput\(|[=(] ?input\b|sys\.stdin|\bstdin\.|open\(0\)|\bos\.read\b")
_WRITES_OUTPUT = re.compile(r"\bprint\b|\bstdout\b")
_MOST_BLOCKS = 200
_MOST_CLOSING_CANDIDATES = 7
_MOST_PARSES = 10


def parsed(code: str) -> ast.Module | None:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def find_solution(reply: str, names: Collection[str], starter: str = "") -> str:
    """The last block that defines one of `names`, or with none, the last program. Empty if there is no code."""
    fenced, loose = _blocks(reply)
    signs = [_READS_INPUT, _WRITES_OUTPUT]
    if names:
        signs = [_defining(names), _defining([r"\w+"], assigned=False)]
    for sign in signs:
        for blocks in (fenced, loose):
            places = [place for place, block in enumerate(blocks) if sign.search(_dedented(block))]
            if places:
                up_to_last = blocks[: places[-1] + 1]
                return _with_what_it_uses(list(map(_dedented, up_to_last)), names)
        if names and starter:  # A model that continues the prompt's code writes only the function's body.
            whole = _continued(starter, [reply, *reversed(fenced), *_before_fence(reply)])
            if whole:
                return whole
    if fenced:
        return _dedented(fenced[-1])
    return reply if reply.strip() else ""


def starter_code(prompt: str) -> str:
    """The code in a prompt, if it ends in a function that has no body yet. One that has could pass the tests."""
    fenced, loose = _blocks(prompt)
    for block in map(_dedented, reversed(fenced or loose)):
        tree = parsed_starter(block)
        if not tree or not tree.body:
            continue
        last = tree.body[-1]
        if isinstance(last, ast.FunctionDef) and all(map(_is_filler, last.body)):
            return block
    return ""


def parsed_starter(code: str) -> ast.Module | None:
    return parsed(code) or parsed(f"{code.rstrip()} pass")


def _is_filler(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)


def bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    targets = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in targets if isinstance(name.ctx, ast.Store)}


def used_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _defining(names: Collection[str], assigned: bool = True) -> re.Pattern[str]:
    """By its text, so that a last attempt with a syntax error is not passed over for an earlier one."""
    either = "|".join(names)
    definition = rf"(?:async def|def|class) +(?:{either})\b"
    if not assigned:
        return re.compile(f"^{definition}", re.MULTILINE)
    assignment = rf"(?:{either}) *= *(?:lambda\b|[\w.]+ *$)"
    return re.compile(f"^[ \t]*{definition}|^{assignment}", re.MULTILINE)


def _blocks(reply: str) -> tuple[list[str], list[str]]:
    """Those inside fences, and the code that stands outside any."""
    if parsed(_dedented(reply)):  # A fence in it is inside a string.
        whole = [reply] if reply.strip() else []
        return whole, []
    tagged = [tag[2] for tag in _TAGGED.finditer(reply)]
    tagged = [text for text in tagged if "```" in text or ("```" not in reply and _CODE_LINE.search(text))]
    if tagged:
        return _blocks(tagged[-1])
    fenced, outside = _split_at_fences(reply)
    return fenced, [code for text in outside for code in _amid_prose(text)]


def _split_at_fences(reply: str) -> tuple[list[str], list[str]]:
    """The blocks that may be Python, and the text between all blocks."""
    fenced = []
    outside = []
    fences = list(_FENCE.finditer(reply))[-2 * _MOST_BLOCKS :]
    place = 0
    number = 0
    while number < len(fences):
        opening = fences[number]
        outside.append(reply[place : opening.start()])
        closing = _closing(reply, opening, fences[number + 1 : number + 1 + _MOST_CLOSING_CANDIDATES])
        end = closing.start() if closing else len(reply)
        block = reply[opening.end() : end]
        if not opening["other"] and block.strip():
            fenced.append(block)
        if not closing:
            place = len(reply)
            break
        place = closing.end()
        number = fences.index(closing, number)
        if not closing["python"]:  # A fence that names Python opens the next block, whatever came before it.
            number += 1
    outside.append(reply[place:])
    return fenced, outside


def _closing(reply: str, opening: re.Match[str], later: list[re.Match[str]]) -> re.Match[str] | None:
    """The next fence, unless that one stands inside a string of the code."""
    for fence in later[::2]:
        if parsed(_dedented(reply[opening.end() : fence.start()])):
            return fence
    return later[0] if later else None


def _amid_prose(text: str) -> Iterator[str]:
    """Each stretch from a line that looks like code to the first line at the margin that is none."""
    text = _dedented(text)
    for _ in range(_MOST_BLOCKS):
        start = _CODE_LINE.search(text)
        if not start:
            return
        lines = text[start.start() :].splitlines(keepends=True)
        count = _lines_of_code(lines)
        if count:
            yield "".join(lines[:count])
        text = "".join(lines[count or 1 :])


def _lines_of_code(lines: list[str]) -> int:
    count = len(lines)
    for _ in range(_MOST_PARSES):
        try:
            ast.parse("".join(lines[:count]))
        except SyntaxError as error:
            fault = min(error.lineno or count, count) - 1
            if lines[fault][:1].isspace() or lines[fault].startswith(("def ", "class ")):
                break  # The code itself is broken.
            count = fault
        except (ValueError, RecursionError, MemoryError):
            break
        else:
            break
    return count


def _before_fence(reply: str) -> list[str]:
    fence = _FENCE.search(reply)
    if not fence:
        return []
    return [reply[: fence.start()]]


def _continued(starter: str, bodies: list[str]) -> str:
    for body in filter(str.strip, bodies):
        for text in (body, textwrap.indent(body, "    "), f"    {body}"):
            first_line = next(line for line in text.splitlines() if line.strip())
            whole = f"{starter.rstrip()}\n{text}"
            if first_line[0].isspace() and parsed(whole):
                return whole
    return ""


def _with_what_it_uses(blocks: list[str], names: Collection[str]) -> str:
    """The last block, after the imports and definitions of earlier ones that it lacks."""
    *earlier, code = blocks
    if not earlier:
        return code
    tree = parsed(code)
    if not tree:
        return code
    have = {name for statement in tree.body for name in bound_names(statement)}
    lacking = (used_names(tree) | set(names)) - have
    borrowed = []
    statements = [statement for block in filter(None, map(parsed, earlier)) for statement in block.body]
    definitions = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom
    for statement in reversed(statements):
        is_constant = isinstance(statement, ast.Assign) and all(map(str.isupper, bound_names(statement)))
        if (is_constant or isinstance(statement, definitions)) and bound_names(statement) & lacking:
            have |= bound_names(statement)
            lacking = (lacking | used_names(statement)) - have
            borrowed.append(ast.unparse(statement))
    if not borrowed:
        return code
    future = [line for line in code.splitlines() if line.startswith("from __future__ ")]
    rest = [line for line in code.splitlines() if line not in future]
    return "\n".join([*future, *reversed(borrowed), *rest])


def _dedented(code: str) -> str:
    """`dedent` also empties lines of spaces, even inside a string, so code at the margin is left alone."""
    is_indented = re.match(r"(?:[ \t\r]*\n)*[ \t]", code)
    return textwrap.dedent(code) if is_indented else code
