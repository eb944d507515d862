"""The modules that the notebooks of release 83a1bad import, and nothing else.

Each old function calls today's. Where that gives a DataFrame, the old name gives a list of dicts.
"""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from dsv4lab.frames import to_rows

# Each old module, and where its functions are now.
HOMES = {
    "prepare.environment": "server.environment",
    "serving.command": "server.launch",
    "serving.engines": "server.engines",
    "serving.patching": "server.patching",
    "studies.advice": "experiments.sweep",
    "studies.design": "experiments.sweep.design",
    "studies.latency": "experiments.prefill",
    "studies.load": "experiments.load",
    "studies.negative": "experiments.negative",
    "studies.primer": "experiments.primer",
    "studies.speculation": "experiments.tool_calls.speculation",
    "studies.sweep": "experiments.sweep",
    "views.inline": "display",
    "views.site": "report.site",
    "views.widgets": "report.widgets",
    **dict.fromkeys(("prepare.download", "prepare.tree"), "server.weights"),
    **dict.fromkeys(("probes.gates", "studies.startup", "views.kv_figure"), "experiments.launch"),
    **dict.fromkeys(("probes.needle", "studies.recall"), "experiments.needle"),
    **dict.fromkeys(("studies.tool_calls", "views.load_figures"), "experiments.tool_calls"),
    **dict.fromkeys(("views.figures", "views.sweep_tables"), "experiments.sweep.exhibits"),
}
# The functions that have another name there, or another signature.
CHANGED: dict[str, Any] = {
    "download.conclude": "conclude_download",
    "tree.build": "build_tree",
    "tree.changes": "tree_changes",
    "tree.conclude": "conclude_tree",
    "latency.prefills": "by_state",
    "latency.isolations": "isolation",
    "startup.figures": "startup_figures",
    "figures.sweep_timing": "timing_figure",
    "kv_figure.need_by_batch": "kv_figure",
    "load_figures.tool_call_rates": "rates_figure",
    "inline.link": lambda path, text: pkgutil.resolve_name("dsv4lab.report.site.link")(path, text),
    "gates.run": lambda lab, g, n: _new("launch.answer_gates")(_with(lab, gates=g, needle=n)),
    "needle.grid": lambda lab, settings: _new("needle.grid")(_with(lab, needle=settings)),
    "load.sweep": lambda lab, settings: _new("load.sweep")(_with(lab, load=settings)),
    "load.server_table": lambda levels: _new("load.table")(levels, _new("load.SERVER")),
    "tool_calls.own_suites": lambda lab, p: _new("tool_calls.own_suites")(_with(lab, **dict(p))),
    "tool_calls.bfcl_subset": lambda lab, p: _new("tool_calls.bfcl_subset")(_with(lab, **dict(p))),
    "recall.cold": lambda trials: _new("stats.cold")(trials),
    "recall.rates": lambda trials, *by: _new("stats.rates")(trials, by),
    "figures.needle_heatmap": lambda trials: _new("needle.heatmap")(trials),
    "load_figures.load_curves": lambda levels: _new("load.curves")(levels),
    "sweep_tables.coverage": lambda results: _joined(results, "indexer.coverage_table"),
    "sweep_tables.timings": lambda results: _joined(results, "analysis.timing_table"),
    "sweep_tables.recommendations": lambda results: _joined(results, "analysis.recommend"),
}


def _new(name: str) -> Any:
    return pkgutil.resolve_name(f"dsv4lab.experiments.{name}")


def _with(lab: Any, **sections: Any) -> Any:
    """A lab with these sections of its profile, which the old functions took beside it."""
    other = lab.at(None)
    other.profile = lab.profile.model_copy(update=sections)
    return other


def _joined(results: Any, table: str) -> Any:
    return _new("sweep.exhibits.joined")(results, _new(f"sweep.{table}"))


def _old_function(module: str, name: str) -> Any:
    found = CHANGED.get(f"{module.partition('.')[2]}.{name}", name)
    if isinstance(found, str):
        found = getattr(importlib.import_module(f"dsv4lab.{HOMES[module]}"), found)

    def listed(*arguments: Any, **options: Any) -> Any:
        result = found(*arguments, **options)
        return to_rows(result) if hasattr(result, "reset_index") else result

    return listed if isinstance(found, FunctionType) else found


class _OldModules:
    """Finds and loads the old modules and their packages."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = any(f"dsv4lab.{old}.".startswith(f"{name}.") for old in HOMES) and "." in name
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (old := module.__name__.removeprefix("dsv4lab.")) in HOMES:
            vars(module)["__getattr__"] = lambda name: _old_function(old, name)


def install() -> None:
    sys.meta_path.insert(0, _OldModules())  # first, as an upgrade may leave empty folders behind
