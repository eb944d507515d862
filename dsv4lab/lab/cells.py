"""The watch on a live Jupyter kernel, which makes a notebook safe to play in.

It tells the lab when a cell is run again, leaves out the cells of a skipped stage, and stores the
cells that led to a conclusion as the stage's executed notebook.
"""

import ast
import contextlib
from typing import Any

from dsv4lab.base import files, privacy
from dsv4lab.base.files import Json
from dsv4lab.errors import Failed, LabError
from dsv4lab.experiments import Experiment
from dsv4lab.lab import SCRATCH, Lab


class Watch(ast.NodeTransformer):
    """Follows the cells of this kernel on behalf of the lab that was opened last."""

    lab: Lab
    running: Any = None  # the cell

    def start(self, shell: Any, lab: Lab, experiment: Experiment, skipped: bool) -> None:
        self.shell = shell
        self.lab = lab
        self.experiment = experiment
        self.skipped = skipped
        self.cells: dict[object, Json] = {}
        self.undefined: set[str] = set()  # what the skipped cells would have assigned
        self.saved = 0
        self.before_cell(self.running)
        if self not in shell.ast_transformers:
            shell.ast_transformers.append(self)
            shell.events.register("pre_run_cell", self.before_cell)
            shell.events.register("post_run_cell", self.after_cell)
            if hasattr(shell, "kernel"):
                shell.display_pub.register_hook(self.on_display)

    def on_display(self, message: Json) -> Json:
        """Add what a cell displays to IPython's history, which has what it prints."""
        from IPython.core.history import HistoryOutput

        if data := message["content"].get("data"):
            outputs = self.shell.history_manager.outputs[self.shell.displayhook.prompt_count]
            outputs.append(HistoryOutput("display_data", data))
        return message

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        """In a skipped stage, leave out each cell that builds on its lab."""
        if not self.skipped:
            return cell
        names = [node for node in ast.walk(cell) if isinstance(node, ast.Name)]
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        labs = {name.id for name in names if self.shell.user_ns.get(name.id) is self.lab}
        builds_on_the_lab = labs or self.undefined & {name.id for name in names}
        if assigned & labs or not builds_on_the_lab:
            return cell
        self.undefined |= assigned
        print("Skipped.")
        return ast.Module([], [])

    def before_cell(self, info: Any) -> None:
        """A cell that is run again replaces what it asked and showed. JupyterLab names each."""
        self.running = info
        cell = getattr(info, "cell_id", None) or object()
        self.lab.ledger.begin_cell(cell)
        self.lab.results.begin_cell(cell)

    def after_cell(self, result: Any) -> None:
        if self.skipped or not result:
            return
        error = result.error_in_exec or result.error_before_exec
        results = self.lab.results
        if error:
            self.lab.ledger.break_off_cell()
        else:
            results.end_cell()
        with contextlib.suppress(LabError, OSError):  # a full disk, which the cell has shown
            if error and not results.conclusions:
                self._fail(error)
            if not self.lab.run.runner() and (not error or results.conclusions > self.saved):
                self._keep(result)

    def _fail(self, error: BaseException) -> None:
        """Only a failure of what is examined counts. In a batch, any error does."""
        in_a_batch = self.lab.run.runner()
        if in_a_batch or (isinstance(error, Failed) and self.lab.stage != SCRATCH):
            self.lab.results.fail(error)
        if not (in_a_batch or self.lab.keep_server):
            self.lab.release()

    def _keep(self, result: Any) -> None:
        """Remember the cell. After a conclusion, store the cells as the executed notebook."""
        from jupyter_client.jsonutil import json_clean
        from nbformat import v4

        cell = v4.new_code_cell(result.info.raw_cell, execution_count=result.execution_count)
        for output in self.shell.history_manager.outputs.get(result.execution_count, ()):
            data = {kind: item for kind, item in output.bundle.items() if "widget" not in kind}
            if "stream" in data:
                cell.outputs.append(v4.new_output("stream", text="".join(data["stream"])))
            else:
                cell.outputs.append(v4.new_output("display_data", json_clean(data)))
        self.cells[result.info.cell_id or result.execution_count] = cell
        if self.lab.results.conclusions > self.saved:
            self.saved = self.lab.results.conclusions
            book = privacy.mask_notebook(v4.new_notebook(cells=list(self.cells.values())))
            files.write_json(self.lab.run.path / "notebooks" / self.experiment.notebook, book)


watch = Watch()
