"""Finds the code that a diff changed, as places whose running can be seen.

A place is a statement, or a whole Triton kernel. Only code that does the change's work is a place:
not an import or a definition, and not the `if` that guards a changed line.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

HUNK = re.compile(r"@@ -\S+ \+(\d+)")
KERNEL_DECORATOR = re.compile(r"(\w+\.)*jit\b")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Place:
    node: ast.stmt
    kind: str  # "kernel", "function" for a statement in one, or "module" for one outside any
    lines: list[int]  # those of its lines that were changed


def changed_lines(diff: str) -> set[int]:
    """The new file's lines that a unified diff adds, and each line that follows a bare removal."""
    changed = set()
    number = None
    removed = False
    for line in diff.split("\n"):
        hunk = HUNK.match(line)
        if hunk:
            number = int(hunk[1])
            removed = False
        elif number is None or not line:
            continue
        elif line.startswith("-"):
            removed = True
        else:
            if removed or line.startswith("+"):
                changed.add(number)
            removed = False
            number += 1
    return changed


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
            yield from _inner_statements(child)


def _is_kernel(node: ast.stmt) -> bool:
    if not isinstance(node, FUNCTIONS):
        return False
    return any(KERNEL_DECORATOR.match(ast.unparse(each)) for each in node.decorator_list)


def _does_nothing(node: ast.stmt) -> bool:
    """Whether the statement only imports, defines or documents."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, (ast.Import, ast.ImportFrom, ast.ClassDef, *FUNCTIONS))


def find(parent: ast.AST, changed: set[int], kind: str = "module") -> list[Place]:
    """The places under a module or a statement, in the order of the source."""
    places = []
    for node in _inner_statements(parent):
        lines = sorted(changed.intersection(range(node.lineno, node.end_lineno + 1)))
        if not lines:
            continue
        if _is_kernel(node):
            places.append(Place(node, "kernel", lines))
            continue
        inner = find(node, changed, "function" if isinstance(node, FUNCTIONS) else kind)
        places += inner
        first_inner = next(_inner_statements(node), None)
        if first_inner:  # of a compound statement, only the header is its own
            lines = [line for line in lines if line < first_inner.lineno]
        if lines and not inner and not _does_nothing(node):
            places.append(Place(node, kind, lines))
    return places
