"""Controls for a notebook. Each shows a widget, or in a batch a static picture or table."""

from dsv4lab.report.widgets.browser import run_browser
from dsv4lab.report.widgets.panel import control_panel
from dsv4lab.report.widgets.planner import kv_planner
from dsv4lab.report.widgets.playground import needle_playground

__all__ = ["control_panel", "kv_planner", "needle_playground", "run_browser"]
