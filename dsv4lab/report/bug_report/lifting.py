"""Copies functions of the workbench into the text of a script, with all that they use.

    lifted([runner.main, judge])  # imports of the standard library, constants, and definitions

So a repro.py judges a reply by the very code that found the fault. Names from other modules of the
workbench lose their prefix: `form.find` becomes `find`. A class keeps only the methods that are
called. What only an annotation names is not copied.
"""

import ast
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

PACKAGE = "dsv4lab"


@dataclass
class _Module:
    name: str
    lines: list[str]
    defined: dict[str, ast.stmt] = field(default_factory=dict)
    imported: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # module and member

    def text(self, node: ast.stmt) -> str:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return "\n".join(self.lines[first - 1 : node.end_lineno])

    def own_module(self, name: str) -> "_Module | None":
        """The module of the workbench that this name stands for here, if it is one."""
        value = getattr(sys.modules[self.name], name, None)
        if isinstance(value, ModuleType) and value.__name__.startswith(PACKAGE):
            return _read(value.__name__)
        return None


@functools.cache
def _read(name: str) -> _Module:
    source = inspect.getsource(importlib.import_module(name))
    module = _Module(name, source.split("\n"))
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name=defined) | ast.ClassDef(name=defined):
                module.defined[defined] = node
            case ast.Assign(targets=[ast.Name(id=defined)]):
                module.defined[defined] = node
            case ast.Import(names=names):
                module.imported |= {each.name.split(".")[0]: (each.name, None) for each in names}
            case ast.ImportFrom(module=str(origin), names=names):
                module.imported |= {each.name: (origin, each.name) for each in names}
    return module


def _running(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes under this one that Python evaluates."""
    yield node
    for name, value in ast.iter_fields(node):
        if name not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _running(child)


def _local_names(nodes: list[ast.AST]) -> set[str]:
    stored = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return {*stored, *(node.arg for node in nodes if isinstance(node, ast.arg))}


@dataclass
class _Lifter:
    imports: dict[str, set[str | None]] = field(default_factory=dict)  # members, by module
    taken: dict[str, _Module] = field(default_factory=dict)  # by name, in the order of first use
    constants: list[str] = field(default_factory=list)  # each after those that it uses
    attributes: set[str] = field(default_factory=set)  # that any copied code reads
    methods: list[ast.stmt] = field(default_factory=list)  # that are kept

    def take(self, module: _Module, name: str) -> None:
        if name in module.imported:
            self._take_imported(*module.imported[name])
        elif name in module.defined and self.taken.get(name) is not module:
            if name in self.taken:
                raise ValueError(f"{module.name} and {self.taken[name].name} both define {name}.")
            self.taken[name] = module
            node = module.defined[name]
            for part in _without_methods(node):
                self._take_what_it_uses(module, part)
            if isinstance(node, ast.Assign):
                self.constants.append(name)

    def _take_imported(self, origin: str, member: str | None) -> None:
        origin = origin.replace("typing_extensions", "typing")
        package = origin.partition(".")[0]
        if package == PACKAGE and member:
            self.take(_read(origin), member)
        elif package in sys.stdlib_module_names:
            self.imports.setdefault(origin, set()).add(member)
        else:
            raise ValueError(f"A script cannot import {origin}.")

    def _take_what_it_uses(self, module: _Module, part: ast.AST) -> None:
        nodes = list(_running(part))
        local = _local_names(nodes)
        for node in nodes:
            if isinstance(node, ast.Attribute):
                self.attributes.add(node.attr)
                owner = node.value.id if isinstance(node.value, ast.Name) else ""
                if owner not in local and (other := module.own_module(owner)):
                    self.take(other, node.attr)
        for name in (node.id for node in nodes if isinstance(node, ast.Name)):
            if name not in local and not module.own_module(name):
                self.take(module, name)

    def take_called_methods(self) -> None:
        """A method may call others, so this goes on until none is new."""
        while called := list(self._called_methods()):
            for module, method in called:
                self.methods.append(method)
                self._take_what_it_uses(module, method)

    def _called_methods(self) -> Iterator[tuple[_Module, ast.FunctionDef]]:
        for name, module in self.taken.items():
            for method in _methods(module.defined[name]):
                if method.name in self.attributes and method not in self.methods:
                    yield module, method

    def text_of(self, name: str) -> str:
        module = self.taken[name]
        node = module.defined[name]
        text = module.text(node)
        for method in _methods(node):
            if method not in self.methods:
                text = text.replace(f"\n\n{module.text(method)}", "")
        for prefix in filter(module.own_module, module.imported):
            text = re.sub(rf"(?<![\w.]){prefix}\.(?=\w)", "", text)
        return re.sub(r"  # (type|noqa):.*", "", text)

    def import_lines(self) -> Iterator[str]:
        yield from (f"import {name}" for name in sorted(self.imports) if None in self.imports[name])
        for name, members in sorted(self.imports.items()):
            if named := sorted(filter(None, members)):
                yield f"from {name} import {', '.join(named)}"


def _methods(node: ast.stmt) -> list[ast.FunctionDef]:
    members = node.body if isinstance(node, ast.ClassDef) else []
    return [member for member in members if isinstance(member, ast.FunctionDef)]


def _without_methods(node: ast.stmt) -> list[ast.AST]:
    if not isinstance(node, ast.ClassDef):
        return [node]
    fields = [member for member in node.body if not isinstance(member, ast.FunctionDef)]
    return [*node.decorator_list, *node.bases, *fields]


def lifted(functions: Sequence[Callable[..., Any]]) -> str:
    """The source of these functions and of all that they use, module by module."""
    lifter = _Lifter()
    for function in functions:
        lifter.take(_read(function.__module__), function.__name__)
    lifter.take_called_methods()

    modules = [function.__module__ for function in functions]
    modules += [module.name for module in lifter.taken.values()]

    def place(name: str) -> tuple[int, int]:
        module = lifter.taken[name]
        return modules.index(module.name), module.defined[name].lineno

    definitions = sorted(lifter.taken.keys() - lifter.constants, key=place)
    head = [
        "from __future__ import annotations",
        "\n".join(lifter.import_lines()),
        "\n".join(map(lifter.text_of, lifter.constants)),
    ]
    return "\n\n\n".join(["\n\n".join(head), *map(lifter.text_of, definitions)])
