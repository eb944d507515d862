"""Small questions about syntax trees that several checks ask."""

from __future__ import annotations

import ast

from dsv4lab.patches.source import Definition, Source, Unrecognised, nodes, shape


def known(source: Source, path: str, name: str, *fingerprints: str) -> Definition:
    """A definition, provided that it is the very code that a patch was written for."""
    found = source.find(path, name)
    if shape(found) not in fingerprints:
        raise Unrecognised(f"{name} differs from the code that this patch was written for")
    return found


def statements(scope: ast.AST, text: str) -> list[ast.stmt]:
    """The statements under `scope` that say the same as `text`."""
    wanted = ast.parse(text).body[0]
    dumped = ast.dump(wanted)
    return nodes(scope, type(wanted), lambda node: ast.dump(node) == dumped)


def assignments(scope: ast.AST, name: str) -> list[ast.Assign]:
    return nodes(scope, ast.Assign, lambda node: ast.unparse(node.targets[0]) == name)


def keywords(scope: ast.AST, name: str) -> list[ast.expr]:
    """What the calls under `scope` pass under this name."""
    return [found.value for found in nodes(scope, ast.keyword, lambda node: node.arg == name)]


def constants(scope: ast.AST) -> set[object]:
    return {node.value for node in nodes(scope, ast.Constant)}
