"""Takes single functions out of a vLLM tree, for modules that import only beside a GPU build.

TREES maps each version to the folder that holds its vllm/, stock or patched.
"""

import ast
import builtins
import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def lift(version, path, *functions, **stand_ins):
    """These functions of one file. `stand_ins` are their globals, and what they import."""
    root = Path(json.loads(os.environ["TREES"])[version])
    file = root / "vllm" / path

    def importing(name, *args, **kwargs):
        if name.startswith("vllm._dsv4lab."):
            return SimpleNamespace(**runpy.run_path(root / f"{name.replace('.', '/')}.py"))
        if name.startswith("vllm"):
            return SimpleNamespace(**stand_ins)
        return __import__(name, *args, **kwargs)

    scope = {"__name__": file.stem, "torch": torch, "triton": triton, "tl": tl} | stand_ins
    scope["__builtins__"] = vars(builtins) | {"__import__": importing}
    found = [n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.FunctionDef)]
    # Annotations stay unevaluated. Line numbers are kept, since Triton reads the file again.
    body = ast.parse("from __future__ import annotations").body
    body += [next(node for node in found if node.name == name) for name in functions]
    exec(compile(ast.Module(body, []), file, "exec"), scope)
    return SimpleNamespace(**scope)
