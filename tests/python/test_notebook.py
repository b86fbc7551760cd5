"""The example notebook in a real kernel, on a tiny model, with some cells after it that go wrong."""

import shutil
import sys
import tempfile

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

from tests.helpers import ROOT

FURTHER_CELLS = {
    "refused": "run({'_base_': 'smoke/full', 'optimizer.lrr': 1})",
    "interrupted": """
import os, signal, warnings
from recipe_engine import Callback

class Interrupts(Callback):
    def before_step(self, run):
        if run.step == 2:
            warnings.warn("a <b>warning</b>")
            os.kill(os.getpid(), signal.SIGINT)

recipe = {"_base_": "smoke/full", "output_dir": "stopped", "step_scheduler.max_steps": 3, "validation_dataset": None}
run(recipe, {"callbacks.own": Interrupts})
""",
    "resumed": "run(recipe, {'callbacks.own': Interrupts}).summary['status']",
}


def text_of(outputs):
    return "".join(own.get("text") or own.get("data", {}).get("text/plain", "") for own in outputs)


def test_the_notebook_runs_and_shows_progress_refusals_and_interrupts_plainly(saved_model, tokenizer, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/fine_tune.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    tokenizer.save_pretrained(shutil.copytree(saved_model(), "tiny"))
    (parameters,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += "\nMODEL, STEPS, HELD_OUT, MAX_NEW_TOKENS = 'tiny', 3, 2, 4"
    further = {name: nbformat.v4.new_code_cell(source) for name, source in FURTHER_CELLS.items()}
    for name in ("refused", "interrupted"):
        further[name].metadata["tags"] = ["raises-exception"]
    notebook.cells += further.values()

    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        monkeypatch.setenv("IPYTHONDIR", folder)
        manager = AsyncKernelManager(transport="ipc", ip=f"{folder}/kernel")
        manager.kernel_spec.argv[0] = sys.executable
        NotebookClient(notebook, km=manager, timeout=300).execute(cleanup_kc=True)

    def outputs_of(words):
        return next(cell.outputs for cell in cells if words in cell.source)

    assert [own.text for cell in cells for own in cell.outputs if own.get("name") == "stderr"] == []
    training = outputs_of("run(")
    (bar,) = (own.data["text/html"] for own in training if own.get("data", {}).get("text/html"))
    assert '<progress value="3" max="3">' in bar and "tok/s" in bar
    assert "94 rows" in text_of(training) and "step 1/3" not in text_of(training)
    assert "val_loss" in text_of(outputs_of("result.metrics"))
    assert all(word in text_of(outputs_of("result.evaluate")) for word in ("exact_match", "names_the_drink", "base"))
    assert "behaves as the run's model" in text_of(outputs_of("result.export"))

    (line,) = further["refused"].outputs[-1].traceback
    assert line.startswith("RecipeError") and "Did you mean lr?" in line
    stopped = further["interrupted"].outputs
    assert stopped[-1].traceback == ["KeyboardInterrupt: the run has stopped after a whole step."]
    assert "warning: a <b>warning</b>\n" in text_of(stopped) and "Stopped at step 2 of 3" in text_of(stopped)
    assert all(words in text_of(further["resumed"].outputs) for words in ("step_000002", "'finished'"))
