"""The modules that the notebooks of release 83a1bad import, and nothing else.

Each old function calls today's. Where that gives a DataFrame, the old name gives a list of dicts.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _new(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"dsv4lab.{module}"), name)


def _call(path: str, *arguments: Any) -> Any:
    return _new(f"experiments.{path}")(*arguments)


def _with(lab: Any, **sections: Any) -> Any:
    """A lab with these sections of its profile, which the old functions took beside it."""
    other = lab.at(None)
    other.profile = lab.profile.model_copy(update=sections)
    return other


def _sweep_table(rows_of: str) -> Callable[[Any], Any]:
    return lambda found: _call("sweep.exhibits.joined", found, _new(f"experiments.sweep.{rows_of}"))


# Each old module: where its functions are now, and those that have another name or signature.
MODULES: dict[str, tuple[str, dict[str, Any]]] = {
    "prepare.download": ("server.weights", {"conclude": "conclude_download"}),
    "prepare.environment": ("server.environment", {}),
    "prepare.tree": (
        "server.weights",
        {"build": "build_tree", "changes": "tree_changes", "conclude": "conclude_tree"},
    ),
    "probes.gates": (
        "experiments.launch",
        {"run": lambda lab, g, n: _call("launch.answer_gates", _with(lab, gates=g, needle=n))},
    ),
    "probes.needle": (
        "experiments.needle",
        {"grid": lambda lab, settings: _call("needle.grid", _with(lab, needle=settings))},
    ),
    "serving.command": ("server.launch", {}),
    "serving.engines": ("server.engines", {}),
    "serving.patching": ("server.patching", {}),
    "studies.advice": ("experiments.sweep.analysis", {}),
    "studies.design": ("experiments.sweep.design", {}),
    "studies.latency": ("experiments.prefill", {"prefills": "by_state", "isolations": "isolation"}),
    "studies.load": (
        "experiments.load",
        {
            "sweep": lambda lab, settings: _call("load.sweep", _with(lab, load=settings)),
            "server_table": lambda rows: _call("load.table", rows, _new("experiments.load.SERVER")),
        },
    ),
    "studies.negative": ("experiments.negative", {}),
    "studies.primer": ("experiments.primer", {}),
    "studies.recall": (
        "experiments.needle",
        {
            "cold": lambda trials: _call("stats.cold", trials),
            "rates": lambda trials, *by: _call("stats.rates", trials, by),
        },
    ),
    "studies.speculation": ("experiments.tool_calls.speculation", {}),
    "studies.startup": ("experiments.launch", {"figures": "startup_figures"}),
    "studies.sweep": ("experiments.sweep", {}),
    "studies.tool_calls": (
        "experiments.tool_calls",
        {
            "own_suites": lambda lab, p: _call("tool_calls.own_suites", _with(lab, **dict(p))),
            "bfcl_subset": lambda lab, p: _call("tool_calls.bfcl_subset", _with(lab, **dict(p))),
        },
    ),
    "views.figures": (
        "experiments.sweep.exhibits",
        {"needle_heatmap": lambda t: _call("needle.heatmap", t), "sweep_timing": "timing_figure"},
    ),
    "views.inline": ("display", {}),
    "views.kv_figure": ("experiments.launch", {"need_by_batch": "kv_figure"}),
    "views.load_figures": (
        "experiments.tool_calls",
        {"load_curves": lambda rows: _call("load.curves", rows), "tool_call_rates": "rates_figure"},
    ),
    "views.site": ("report.site", {}),
    "views.sweep_tables": (
        "experiments.sweep.exhibits",
        {
            "coverage": _sweep_table("analysis.coverage_table"),
            "timings": _sweep_table("analysis.timing_table"),
            "recommendations": _sweep_table("analysis.recommend"),
        },
    ),
    "views.widgets": ("report.widgets", {}),
}


class _OldModules:
    """Finds and loads the old modules and their packages."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = any(f"dsv4lab.{old}.".startswith(f"{name}.") for old in MODULES) and "." in name
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home, changed = MODULES.get(module.__name__.removeprefix("dsv4lab."), ("", {}))

        def attribute(name: str) -> Any:
            found = changed.get(name, name)
            found = _new(f"{home}.{found}") if isinstance(found, str) else found
            if isinstance(found, type) or not callable(found):
                return found
            return lambda *arguments, **options: _listed(found(*arguments, **options))

        if home:
            vars(module)["__getattr__"] = attribute


def _listed(result: Any) -> Any:
    return _new("frames.to_rows")(result) if hasattr(result, "reset_index") else result


def install() -> None:
    sys.meta_path.insert(0, _OldModules())  # first, as an upgrade may leave empty folders behind
