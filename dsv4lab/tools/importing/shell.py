"""Follows a shell script as bash would, and gathers its commands without running any."""

import contextlib
import operator
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from dsv4lab.tools.importing.reading import TABLES, UNKNOWN, Reading, unknown
from dsv4lab.tools.importing.words import CONTINUED, PLACEHOLDER, SPACES, Scanner, split, whole

# A condition's value. `min` is "and", `max` is "or", and 1 - value is "not".
NO = 0.0
MAYBE = 0.5
YES = 1.0
BLANK = rf"(?:[{SPACES}]|{CONTINUED})*+"
LINES = rf"(?:\s|#[^\n]*|{CONTINUED})*+"
ALONE = r"(?![^\s;&|()<>])"
CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){ALONE}|;;&?|;&|\)|\Z"
OPENER = rf"(?:if|while|until|for|case|\[\[|\{{|!){ALONE}|\(\(?"
FUNCTION = r"function +([\w:-]+)(?: *\(\))?|([\w:-]+) *\(\)"
COMPARISON = r"\d{1,20} -(eq|ne|lt|le|gt|ge) \d{1,20}"  # named as in `operator`
HEREDOC = r"""<<(-?) *(['"\\]?)(\w+)['"]?"""


@dataclass
class Command:
    """One command, with its words filled in, and the variables and the folder that it gets."""

    words: list[str]
    env: dict[str, str]
    folder: str
    line: int = 1
    stdin: str = ""
    reached: bool = True  # false in a branch that is not taken, or a function that is not called
    unexported: list[str] = field(default_factory=list)

    def path(self, name: str) -> str:
        """The path that a name stands for in this command's folder."""
        return os.path.normpath(Path(self.folder, name))


def commands(text: str, start: Command, reading: Reading) -> list[Command]:
    """The commands of a script. `start` gives its environment, folder and arguments."""
    built_in = {"PWD": start.folder, "0": str(reading.source), "BASH_SOURCE": str(reading.source)}
    variables = {name: [value] for name, value in (start.env | built_in).items()}
    script = Script(text, variables | {"@": start.words}, reading, exported=set(start.env))
    script.reached = start.reached
    while script.block():
        pass
    return script.commands


@dataclass
class Script(Scanner):
    """Follows a script's control flow. What only a run could decide is MAYBE."""

    exported: set[str] = field(default_factory=set)
    commands: list[Command] = field(default_factory=list)
    functions: dict[str, tuple[str, int]] = field(default_factory=dict)  # a text, and where in it
    truth: float = YES  # of the last command
    reached: bool = True
    exports_all: bool = False
    sure: float = NO  # whether this place is reached when its function is called
    returned: float = NO  # whether that function has returned
    status: float | None = None  # what it returned
    # What its local variables hide: each one's items, if it was set, and whether it was exported.
    hidden: dict[str, tuple[list[str] | None, bool]] = field(default_factory=dict)

    def block(self) -> str:
        """Follow commands up to a word that ends a block, and return it. Empty at the end."""
        returned = self.returned
        while True:
            if self.returned > returned:
                with self._branch(1 - self.returned):
                    return self.block()
            self.take(rf"(?:{LINES}(?:;(?![;&])|&))*+{LINES}")
            if end := self.take(CLOSER):
                return end[0]
            self._pipeline()
            self._and()
            while self.take(rf"{BLANK}\|\|"):
                before = self.truth
                with self._branch(1 - before):
                    self._pipeline()
                self.truth = max(before, self.truth)
                self._and()

    def _and(self) -> None:
        if self.take(f"{BLANK}&&"):
            before = self.truth
            with self._branch(before), self.reading.nested():
                self._pipeline()
                self._and()
            self.truth = min(before, self.truth)

    @contextlib.contextmanager
    def _branch(self, taken: float, lasting: bool = True) -> Iterator[None]:
        """Follow what runs only if `taken`. What it may or may not set is unknown after it."""
        before = dict(self.variables)
        exported = set(self.exported)
        reached = self.reached
        sure = self.sure
        self.reading.spend(len(before))
        self.reached = reached and taken > NO
        self.sure = min(sure, taken)
        yield
        self.reached = reached
        self.sure = sure
        if taken == NO or not lasting:
            self.variables = before
            self.exported = exported
        if taken == MAYBE:
            self._doubt_changes(before, exported)

    def _doubt_changes(self, before: dict[str, list[str]], exported_before: set[str]) -> None:
        """Mark as unknown what has changed in the variables since `before`."""
        for name, new in self.variables.items():
            old = before.get(name, [])
            if new == old and (name in self.exported) == (name in exported_before):
                continue
            doubt = unknown("branch", name)
            if len(old) == len(new) == 1 and new[0].startswith(f"{old[0]} "):
                self._set(name, [f"{old[0]} {doubt}"])  # only words were added
            elif new[: len(old)] == old:
                self._set(name, [*old, doubt])  # only items were added
            else:
                self._set(name, [doubt])

    def _pipeline(self) -> None:
        self._command()
        while self.take(rf"{BLANK}\|(?!\|)&?"):
            self._command()
            self.truth = MAYBE

    def _command(self) -> None:
        self.take(LINES)
        self.reading.spend(20)
        with self.reading.nested():
            if named := self.take(FUNCTION):
                if self.reached:
                    self.functions[named[1] or named[2]] = self.text, self.at
                with self._branch(NO):
                    self._command()
            elif opener := self.take(OPENER):
                self._compound(opener[0])
            else:
                self._simple()

    def _compound(self, opener: str) -> None:
        match opener:
            case "if":
                self._if()
            case "while" | "until":
                self.block()
                enters = self.truth if opener == "while" else 1 - self.truth
                with self._branch(min(enters, MAYBE)):
                    self.block()
            case "for":
                self._loop()
            case "case":
                self._case()
            case "[[":
                words = []
                while not self.take(rf"{LINES}(?:\]\]|\Z)"):
                    sign = self.take(rf"{LINES}([;&|()<>]+)")
                    words.append(sign[1] if sign else whole(self._next()))
                self.truth = self._test(words)
            case "((":
                self.take(r".*?(?:\)\)|\Z)")
                self.truth = MAYBE
            case "!":
                self._command()
                self.truth = 1 - self.truth
            case _:
                with self._branch(YES, lasting=opener == "{"):
                    self.block()

    def _if(self) -> None:
        untaken = YES  # whether no earlier branch was taken
        end = "elif"
        while end in ("elif", "else"):
            truth = YES
            if end == "elif" and self.block():  # that block is the condition
                truth = self.truth
            with self._branch(min(untaken, truth)):
                end = self.block()
            untaken = min(untaken, 1 - truth)

    def _loop(self) -> None:
        name, *items = self._words() or [""]
        if items:
            items = items[1:]  # the first word is "in"
        elif name:
            items = self.variables["@"]
        else:  # as in for ((...))
            items = [unknown("form")]
        self.block()
        taken = YES if items else NO
        if len(items) > 1:
            taken = MAYBE
            shown = UNKNOWN.sub("...", name)
            self.reading.notes.append(f"In the loop, ${shown} takes only its first value.")
        with self._branch(taken):
            self.variables[name] = items[:1]
            self.block()

    def _case(self) -> None:
        subject = whole(self.word() or "")
        untaken = YES
        self.take(rf"{LINES}in")
        while patterns := self.take(rf"{LINES}(?!esac)\(?([^)\n]*)\)"):
            choices = [each.strip(" \"'") for each in patterns[1].split("|")]
            truth = max(self._test([subject, "==", choice]) for choice in choices)
            with self._branch(min(untaken, truth)):
                if self.block() == "esac":
                    return
            untaken = min(untaken, 1 - truth)
        self.take(rf"{LINES}esac")

    def _test(self, words: list[str]) -> float:
        """The value of a test in brackets. Only text and whole numbers are compared."""
        for joint, combine in (("||", max), ("-o", max), ("&&", min), ("-a", min)):
            if joint in words and "(" not in words and len(words) < 100:
                at = words.index(joint)
                return combine(self._test(words[:at]), self._test(words[at + 1 :]))
        self.reading.assumed |= set(re.findall(r"\0unset:(\w+)\0", "".join(words)))
        words = [re.sub(r"\0unset:\w+\0", "", word) for word in words]
        if "\0" in "".join(words):
            return MAYBE
        match words:
            case ["!", *rest] if 0 < len(rest) < 4:
                return 1 - self._test(rest)
            case [text] | ["-n", text]:
                return float(bool(text))
            case ["-z", text]:
                return float(not text)
            case [text, "=" | "==" | "!=" as sign, pattern]:
                return float(fnmatchcase(text, pattern[:200]) == (sign != "!="))
            case [left, sign, right] if re.fullmatch(COMPARISON, f"{left} {sign} {right}"):
                return float(getattr(operator, sign[1:])(int(left), int(right)))
        return MAYBE

    def _next(self) -> str:
        """The next word, or else the sign that stands in its place."""
        word = self.word()
        return self.taken(".") if word is None else word

    def _words(self) -> list[str]:
        return [part for word in iter(self.word, None) for part in split(word)]

    def _assignment(self) -> str | None:
        """Follow NAME=word, NAME+=word or NAME=(words), and return the name."""
        start = self.take(rf"{BLANK}([A-Za-z_]\w*)(\[[^]\n]*\])?(\+?)=(\(?)")
        if not start:
            return None
        name, index, adds, array = start.groups()
        items = [] if array else [whole(self.joined())]
        if index:
            items = [unknown("form")]
        while array and not self.take(rf"{LINES}(?:\)|\Z)"):
            self.take(LINES)
            items += split(self._next())
        old = self.variables.get(name, []) if adds or index else []
        self.reading.spend(sum(map(len, old)))
        if array or index:
            self._set(name, old + items)
        else:
            self._set(name, ["".join(old[:1] + items), *old[1:]])
        return name

    def _set(self, name: str, items: list[str]) -> None:
        overruled = name in self.reading.given and "\0" in "".join(items)
        self.variables[name] = [self.reading.given[name]] if overruled else items
        self.reading.remember(name, *items)
        if self.exports_all:
            self.exported.add(name)

    def _declaration(self, builtin: str, options: str) -> None:
        """Follow the rest of a command such as `export A=1 B` or `local -x C`."""
        before = dict(self.variables)
        is_local = builtin not in ("export", "readonly") and "g" not in options
        while (word := self._assignment() or self.word()) is not None:
            name, equals, value = whole(word).partition("=")
            if is_local and self.reached:
                self.hidden.setdefault(name, (before.get(name), name in self.exported))
            if equals:
                self._set(name, [value])
            if builtin == "export" or "x" in options:
                self.exported.add(name)

    def _simple(self) -> None:
        """Follow a command that holds no other, with the assignments before it."""
        line = self.line
        self.truth = YES
        self.reading.spend(len(self.variables))
        if declared := self.take(r"(export|declare|typeset|local|readonly)((?: +-\w+)*) "):
            self._declaration(*declared.groups())
            return
        before = dict(self.variables)
        names = self.exported.union(iter(self._assignment, None))
        env = {}
        for name in sorted(names):
            items = self.variables.get(name, [unknown("unset", name)])
            env[name] = items[0] if items else ""
        others = [name for name in self.variables if name not in names]
        command = Command([], env, "".join(self.variables["PWD"]), line, "", self.reached, others)
        after = self.variables
        self.variables = before  # the words do not see these assignments
        target = self._redirected(command)
        if not command.words:
            self.variables = after
        elif command.words[0] in ("cat", "tee") and command.stdin:
            path = command.path(target or command.words[-1])
            if self.reached:
                self.reading.written[path] = command.stdin
        else:
            self._follow(command)

    def _redirected(self, command: Command) -> str:
        """Read a command's words and its heredoc, and return the file that it writes to."""
        target = ""
        while True:
            if heredoc := self.take(BLANK + HEREDOC):
                command.stdin = self._heredoc(*heredoc.groups())
            elif self.take(rf"{BLANK}[<>]\("):
                self._closed(")", "bare")
                command.words.append(unknown("output"))
            elif self.take(rf"{BLANK}(?!{PLACEHOLDER})(?:\d?[<>]+[&|]?|&>>?)"):
                target = whole(self.word() or "")
            elif (word := self.word()) is not None:
                command.words += split(word)
            else:
                return target

    def _heredoc(self, strips: str, quoted: str, tag: str) -> str:
        """Take a heredoc's lines out of the text, and return them."""
        rest = rf"(?:\\\n|[^\n])*+\n?(.*?)(?:^[ \t]*{tag}[ \t]*$|\Z)"
        match = re.compile(rest, re.DOTALL | re.MULTILINE).match(self.text, self.at)
        assert match
        blank = re.sub(".", " ", self.text[match.start(1) : match.end()])
        self.reading.spend(len(self.text) // 100)
        self.text = self.text[: match.start(1)] + blank + self.text[match.end() :]
        body = re.sub(r"(?m)^\t+", "", match[1]) if strips else match[1]
        lines = Scanner(body, self.variables, self.reading)
        return body if quoted else whole(lines.until("", "heredoc"))

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Follow a function's body, and then put back what its local variables hid."""
        outer = self.hidden
        self.hidden = {}
        yield
        for name, (items, was_exported) in self.hidden.items():
            self.variables.pop(name, None)
            if items is not None:
                self.variables[name] = items
            if not was_exported:
                self.exported.discard(name)
        self.hidden = outer

    def _call(self, name: str, arguments: list[str]) -> None:
        """Follow a function's body, and then come back to this place."""
        outer = self.text, self.at, self.variables["@"], self.sure, self.returned, self.status
        self.text, self.at = self.functions[name]
        self.variables["@"] = arguments
        self.sure = YES
        self.returned = NO
        self.status = None
        with self._scope():
            self._command()
        if self.status is not None:
            self.truth = self.status
        self.text, self.at, self.variables["@"], self.sure, self.returned, self.status = outer

    def _follow(self, command: Command) -> None:
        """Do what one of the shell's own commands does to the variables, or keep the command."""
        match command.words:
            case [name, *arguments] if name in self.functions:
                if self.reached:
                    self._call(name, arguments)
            case ["return", *code] if self.sure:
                status = float(code == ["0"]) if code and code[0].isdigit() else MAYBE
                self.status = status if self.sure == YES and self.status is None else MAYBE
                if status or self.sure == YES:  # else it guards against an error, as `exit` does
                    self.returned = max(self.returned, self.sure)
            case ["[", *words, "]"] | ["test", *words]:
                self.truth = self._test(words)
            case ["cd", path]:
                self.variables["PWD"] = [command.path(path)]
            case ["set", "--", *words]:
                self.variables["@"] = words
            case ["set", *words]:
                for word in filter(re.compile(r"[-+]\w*a").match, words):
                    self.exports_all = word[0] == "-"
            case ["shift", *count]:
                by = int(count[0]) if count and re.fullmatch("[0-9]{1,9}", count[0]) else 1
                if by <= len(self.variables["@"]):
                    self.variables["@"] = self.variables["@"][by:]
            case ["unset", *names]:
                self.exported -= set(names)
                for name in set(names) - {"PWD", "@"}:
                    self.variables.pop(name, None)
            case ["read", *names]:
                for name in names:
                    self._set(name, [unknown("output")])
                self.truth = MAYBE
            case ["false"] | ["getopts", *_]:
                self.truth = NO
            case [name, *_] if name not in TABLES["harmless"]:
                self.truth = YES if name in TABLES["succeeding"] else MAYBE
                self.commands.append(command)
