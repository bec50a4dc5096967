"""The statement that a line is part of, and what it does with the value of an expression."""

import ast
import copy
import functools
import warnings
from collections.abc import Iterator

from obsrt.base.faults import pass_on
from obsrt.record import sources
from obsrt.record.keys import Site

MAX_CHARACTERS = 300  # of a statement as it is shown
_MAX_FILE_CHARACTERS = 2**21

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_SIZED = ("range", "arange", "zeros", "ones", "empty", "full", "view", "reshape", "narrow", "topk")


@functools.lru_cache(32)
def _parse(text: str) -> ast.AST | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has given them once already
            return ast.parse(text) if len(text) <= _MAX_FILE_CHARACTERS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        pass_on(error)
        return None


def _paths(site: Site) -> Iterator[list[ast.AST]]:
    """To each node that spans the line, from the root. A node comes before its children."""
    root = _parse("".join(sources.lines_of(site.file)))
    unvisited = [[root]] if root else []
    while unvisited:
        yield (path := unvisited.pop())
        for child in ast.iter_child_nodes(path[-1]):
            if getattr(child, "lineno", 0) <= site.line <= getattr(child, "end_lineno", site.line):
                unvisited.append([*path, child])


def statement(site: Site) -> str:
    """On one line. Of a block, only its head."""
    text = sources.line(site.file, site.line)
    found = [path[-1] for path in _paths(site) if isinstance(path[-1], ast.stmt)]
    if found and not isinstance(found[-1], ast.Try | ast.Match):
        head = copy.copy(found[-1])
        blocks = [name for name in _BLOCKS if hasattr(head, name)]
        vars(head).update({name: [] for name in blocks})
        parts = ast.walk(head) if blocks else [head]
        last = max(
            (getattr(x, "end_lineno", 0) for x in parts if x is not head or not blocks), default=0
        )
        if head.lineno < last and site.line <= last:
            text = ast.unparse(head).strip()
    return text if len(text) <= MAX_CHARACTERS else text[: MAX_CHARACTERS - 3] + "..."


def use_of(site: Site, span: tuple[int, ...]) -> str | None:
    """What the expression at `span` reads a number for: `index`, `branch` or `number`.

    `subscript` if it is one itself. None if it is for none of these, or that cannot be told.
    """
    fields = ("lineno", "end_lineno", "col_offset", "end_col_offset")
    for path in _paths(site):
        node = path[-1]
        own = tuple(getattr(node, name, None) for name in fields)
        # A method's call is placed at its name, if that is on a later line than its object.
        is_it = own[1::2] == span[1::2] if isinstance(node, ast.Call) else own == span
        if not is_it or not isinstance(node, ast.expr):
            continue
        if isinstance(node, ast.Subscript):
            return "subscript"
        if isinstance(node, ast.Call) and _name(node) in _SIZED:
            return "number"
        return _use(path) or _later_use(path)
    return None


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _use(path: list[ast.AST]) -> str | None:
    for node, parent in zip(path[::-1], path[-2::-1], strict=False):
        if isinstance(parent, ast.Subscript) and node is parent.slice:
            return "index"
        if node is getattr(parent, "test", None) or node in getattr(parent, "ifs", ()):
            return "branch"
        if isinstance(parent, ast.Call) and node is not parent.func and _name(parent) in _SIZED:
            return "number"
        if isinstance(parent, ast.stmt):
            break
    return None


def _later_use(path: list[ast.AST]) -> str | None:
    """Of the variable that takes the value, in the statements that follow in its block."""
    at = max(index for index, node in enumerate(path) if isinstance(node, ast.stmt))
    assignment = path[at]
    if not isinstance(assignment, ast.Assign) or not isinstance(assignment.targets[0], ast.Name):
        return None
    siblings = list(ast.iter_child_nodes(path[at - 1]))
    unvisited = [[each] for each in siblings[: siblings.index(assignment) : -1]]
    while unvisited:
        way = unvisited.pop()
        if getattr(way[-1], "id", None) == assignment.targets[0].id and (use := _use(way)):
            return use
        unvisited += ([*way, child] for child in ast.iter_child_nodes(way[-1]))
    return None
