"""The solution in a reply, found as a person would find it."""

import ast
import re
import textwrap
from collections.abc import Collection, Iterator

_TAGGED = re.compile(r"<(answer|code|solution)>((?:(?!<\1>).)*?)(?:</\1>|\Z)", re.DOTALL)
_FENCE = re.compile(
    r"(?:`{3,}+|^[ \t]*+~{3,}+)[ \t]*+"
    r"(?:(?P<python>(?i:python3?|py3?))(?:[ \t]*+(?:(?:title|\{)[^\n]*+)?\r?\n|[ \t]++|(?=def |class |import |from ))"
    r"|(?P<other>[\w+#-]++)[ \t]*+\r?\n)?",
    re.MULTILINE,
)
_CODE_LINE = re.compile(
    r"^(?:(?:async def|def|class|import|from|for|while|if|try|with)\b|@|[\w, ]+ ?=|[\w.]+\()", re.MULTILINE
)
_READS_INPUT = re.compile(r"\binput\(|[=(] ?input\b|sys\.stdin|\bstdin\.|open\(0\)|\bos\.read\b")
_WRITES_OUTPUT = re.compile(r"\bprint\b|\bstdout\b")
_MOST_BLOCKS = 200


def parsed(code: str) -> ast.Module | None:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def find_solution(reply: str, names: Collection[str], starter: str = "") -> str:
    """The last block that defines one of `names`, or with none, the last program. Empty if there is no code."""
    fenced, loose = _blocks(reply)
    wanted = [_defining(names), _defining([r"\w+"], assigned=False)] if names else [_READS_INPUT, _WRITES_OUTPUT]
    for sign in wanted:
        for blocks in (fenced, loose):
            if places := [place for place, block in enumerate(blocks) if sign.search(_dedented(block))]:
                return _with_what_it_uses(list(map(_dedented, blocks[: places[-1] + 1])), names)
        # A model that continues the prompt's code writes only the function's body.
        if names and starter and (whole := _continued(starter, [reply, *reversed(fenced), *_before_fence(reply)])):
            return whole
    return _dedented(fenced[-1]) if fenced else reply if reply.strip() else ""


def starter_code(prompt: str) -> str:
    """The code in a prompt, if it ends in a function that has no body yet. One that has could pass the tests."""
    fenced, loose = _blocks(prompt)
    for block in map(_dedented, reversed(fenced or loose)):
        tree = parsed_starter(block)
        last = tree.body[-1] if tree and tree.body else None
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
    assignment = rf"|^(?:{either}) *= *(?:lambda\b|[\w.]+ *$)" if assigned else ""
    indent = "[ \t]*" if assigned else ""
    return re.compile(rf"^{indent}(?:async def|def|class) +(?:{either})\b{assignment}", re.MULTILINE)


def _blocks(reply: str) -> tuple[list[str], list[str]]:
    """Those inside fences, and the code that stands outside any."""
    if parsed(_dedented(reply)):  # A fence in it is inside a string.
        return [reply] if reply.strip() else [], []
    tagged = [found[2] for found in _TAGGED.finditer(reply)]
    tagged = [text for text in tagged if "```" in text or ("```" not in reply and _CODE_LINE.search(text))]
    if tagged:
        return _blocks(tagged[-1])
    fenced, outside = [], []
    fences = list(_FENCE.finditer(reply))[-2 * _MOST_BLOCKS :]
    place = number = 0
    while number < len(fences):
        opening = fences[number]
        outside.append(reply[place : opening.start()])
        closing = _closing(reply, opening, fences[number + 1 : number + 8])
        place = closing.end() if closing else len(reply)
        block = reply[opening.end() : closing.start() if closing else place]
        if not opening["other"] and block.strip():
            fenced.append(block)
        # A fence with a language opens a block, whatever came before it.
        reopens = closing and closing["python"]
        number = fences.index(closing, number) + (not reopens) if closing else len(fences)
    outside.append(reply[place:])
    return fenced, [code for text in outside for code in _amid_prose(text)]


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
        if not (start := _CODE_LINE.search(text)):
            return
        lines = text[start.start() :].splitlines(keepends=True)
        count = _lines_of_code(lines)
        if count:
            yield "".join(lines[:count])
        text = "".join(lines[count or 1 :])


def _lines_of_code(lines: list[str]) -> int:
    count = len(lines)
    for _ in range(10):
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
    return [reply[: fence.start()]] if (fence := _FENCE.search(reply)) else []


def _continued(starter: str, bodies: list[str]) -> str:
    for body in filter(str.strip, bodies):
        for text in (body, textwrap.indent(body, "    "), f"    {body}"):
            first_line = next(line for line in text.splitlines() if line.strip())
            if first_line[0].isspace() and parsed(whole := f"{starter.rstrip()}\n{text}"):
                return whole
    return ""


def _with_what_it_uses(blocks: list[str], names: Collection[str]) -> str:
    """The last block, after the imports and definitions of earlier ones that it lacks."""
    *earlier, code = blocks
    if not earlier or not (tree := parsed(code)):
        return code
    have = {name for statement in tree.body for name in bound_names(statement)}
    lacking, borrowed = (used_names(tree) | set(names)) - have, list[str]()
    statements = [statement for block in filter(None, map(parsed, earlier)) for statement in block.body]
    definitions = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom
    for statement in reversed(statements):
        is_constant = isinstance(statement, ast.Assign) and all(map(str.isupper, bound_names(statement)))
        if (is_constant or isinstance(statement, definitions)) and bound_names(statement) & lacking:
            have |= bound_names(statement)
            lacking = (lacking | used_names(statement)) - have
            borrowed.append(ast.unparse(statement))
    future = [line for line in code.splitlines() if line.startswith("from __future__ ")]
    own = [line for line in code.splitlines() if line not in future]
    return "\n".join([*future, *reversed(borrowed), *own]) if borrowed else code


def _dedented(code: str) -> str:
    """`dedent` also empties lines of spaces, even inside a string, so code at the margin is left alone."""
    return textwrap.dedent(code) if re.match(r"(?:[ \t\r]*\n)*[ \t]", code) else code
