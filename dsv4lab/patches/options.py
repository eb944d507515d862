"""The flags and variables that an installed vLLM accepts. Its source is read, never imported."""

import ast
import re

from dsv4lab.patches import Install, Source, Unrecognised, syntax

FRONT_END = [f"vllm/entrypoints/{place}/cli_args.py" for place in ("common", "launchers", "openai")]
ENGINE = "vllm/engine/arg_utils.py"
PARSER = "vllm/utils/argparse_utils.py"
VARIABLES = "vllm/envs.py"


def flags(install: Install) -> set[str]:
    """The flags of `vllm serve`, without their dashes. Empty where its parser cannot be read."""
    source = Source(install.roots)
    try:
        front_end = source.tree(source.first(*FRONT_END))
        engine = source.tree(ENGINE)
    except Unrecognised:  # it is in an image, or is not where it is expected
        return set()
    names = [*_fields(front_end), *_added_arguments(front_end), *_added_arguments(engine)]
    known = {name.replace("_", "-").removeprefix("no-") for name in names}
    if source.exists(PARSER) and "--disable-" in syntax.constants(source.tree(PARSER)):
        # This parser gives each --enable-x a --disable-x, and the other way round.
        for old, new in (("enable-", "disable-"), ("disable-", "enable-")):
            known |= {new + name.removeprefix(old) for name in known if name.startswith(old)}
    return known


def _fields(tree: ast.Module) -> list[str]:
    """The fields of every class. In the front end, each of them is a flag."""
    statements = [node for kind in syntax.nodes(tree, ast.ClassDef) for node in kind.body]
    return [ast.unparse(node.target) for node in statements if isinstance(node, ast.AnnAssign)]


def _added_arguments(tree: ast.Module) -> list[str]:
    """The long flags that calls of `add_argument` name."""
    names = []
    for call in syntax.calls(tree, "add_argument"):
        words = [str(word.value) for word in call.args if isinstance(word, ast.Constant)]
        names += [word.removeprefix("--") for word in words if word.startswith("--")]
    return names


def variables(install: Install) -> set[str] | None:
    """The VLLM_ variables that it reads. None where its list of them cannot be read."""
    try:
        text = Source(install.roots).text(VARIABLES)
    except Unrecognised:
        return None
    return set(re.findall(r'"(VLLM_\w+)"', text))
