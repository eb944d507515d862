"""Small questions about syntax trees. A `scope` is the node under which to look."""

import ast
import functools
from collections.abc import Callable
from typing import TypeVar

from dsv4lab.patches import Unrecognised

N = TypeVar("N", bound=ast.AST)


@functools.lru_cache(maxsize=256)
def _walk(scope: ast.AST) -> list[ast.AST]:
    """What `ast.walk` yields, in half the time. The checks ask about the same few scopes often."""
    found = [scope]
    for node in found:
        for field in node._fields:
            value = getattr(node, field, None)
            if isinstance(value, ast.AST):
                found.append(value)
            elif isinstance(value, list):
                found += [item for item in value if isinstance(item, ast.AST)]
    return found


def nodes(scope: ast.AST, kind: type[N], where: Callable[[N], object] = bool) -> list[N]:
    """The nodes of one kind under `scope`, in the order of the text."""
    found = [node for node in _walk(scope) if isinstance(node, kind) and where(node)]
    return sorted(found, key=lambda n: (getattr(n, "lineno", 0), getattr(n, "col_offset", 0)))


def only(found: list[N], what: str) -> N:
    """The one node that was found. Raises Unrecognised if there are none, or several."""
    if len(found) != 1:
        raise Unrecognised(f"expected one {what}, and found {len(found)}")
    return found[0]


def names(scope: ast.AST) -> set[str]:
    """Every name, attribute and import that the code uses. Comments and strings do not count."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name", ast.ImportFrom: "module"}
    return {getattr(n, fields[type(n)]) or "" for n in _walk(scope) if type(n) in fields}


def constants(scope: ast.AST) -> set[object]:
    return {node.value for node in nodes(scope, ast.Constant)}


def calls(scope: ast.AST, name: str) -> list[ast.Call]:
    """The calls of a function or method of this name."""
    return nodes(scope, ast.Call, lambda call: _called_name(call) == name)


def _called_name(call: ast.Call) -> str | None:
    match call.func:
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return None


def statement(scope: ast.AST, function: str) -> ast.stmt:
    """The one simple statement that calls a function."""
    found = nodes(scope, ast.stmt, lambda s: not hasattr(s, "body") and calls(s, function))
    return only(found, f"call of {function}")


def statements(scope: ast.AST, text: str) -> list[ast.stmt]:
    """The statements under `scope` that say the same as `text`."""
    return _equal_nodes(scope, ast.parse(text).body[0])


def says(scope: ast.AST, text: str) -> bool:
    """Whether this statement or expression is anywhere under `scope`."""
    wanted = ast.parse(text).body[0]
    return bool(_equal_nodes(scope, wanted.value if isinstance(wanted, ast.Expr) else wanted))


def _equal_nodes(scope: ast.AST, wanted: N) -> list[N]:
    dumped = ast.dump(wanted)
    return nodes(scope, type(wanted), lambda node: ast.dump(node) == dumped)


def assignments(scope: ast.AST, name: str) -> list[ast.Assign]:
    return nodes(scope, ast.Assign, lambda node: ast.unparse(node.targets[0]) == name)


def assignment(scope: ast.AST, name: str) -> ast.Assign:
    return only(assignments(scope, name), f"assignment to {name}")


def keywords(scope: ast.AST, name: str) -> list[ast.expr]:
    """What the calls under `scope` pass under this name."""
    return [keyword.value for keyword in nodes(scope, ast.keyword) if keyword.arg == name]


def signature(function: ast.AST) -> ast.arguments:
    """A function's own signature, and not that of a function inside it."""
    return nodes(function, ast.arguments)[0]


def parameters(function: ast.AST) -> list[str]:
    """The names of a function's parameters, in their order."""
    return [parameter.arg for parameter in nodes(signature(function), ast.arg)]
