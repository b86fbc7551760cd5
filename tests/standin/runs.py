"""Runs a smoke recipe for a few steps, and keeps its gradients and each step's host waits."""

import gc
import re
from types import SimpleNamespace

import pytest

import recipe_engine
from recipe_engine import BaseRecipe
from tests import standin
from tests.helpers import ROOT, read_jsonl
from tests.parts import Recorder
from tests.standin import waits

SMOKE = sorted(path.stem for path in (ROOT / "recipes/smoke").glob("*.yaml"))
MOST_WAITS = 2


def only_on(*names):
    return pytest.mark.skipif(standin.active not in names, reason=f"it is for the stand-in {' or '.join(names)}")


class Counting(BaseRecipe):
    """A step's waits are all from the reading of its data to its log, without those of validating and saving."""

    def train(self):
        self.waits = []
        gc.collect()  # Or an earlier run's pinned memory might be freed, and waited for, in this one.
        gc.freeze()
        with waits.recorded() as self.noted:
            super().train()

    def perform(self, actions):
        # Not the recorder's, nor those of a kernel's trial, which comes once in a process, when it is first needed.
        self.waits.append([line for line in self.noted if not re.search(r"tests/parts\.py|/trials\.py", line)])
        self.noted.clear()
        super().perform(actions)

    def validate(self):
        self._uncounted(super().validate)

    def save(self):
        self._uncounted(super().save)

    def _uncounted(self, action):
        count = len(self.noted)
        action()
        del self.noted[count:]


def smoke(name, folder, **overrides):
    """Train for two steps. In the overrides, `__` stands for a dot."""
    settings = {"output_dir": folder, "step_scheduler.max_steps": 2, "step_scheduler.max_tokens": None}
    settings |= {"recipe._target_": f"{__name__}.Counting", "callbacks.recorder._target_": "tests.parts.Recorder"}
    for slot, spec in recipe_engine.load_recipe(f"smoke/{name}", {"device": "cpu"}).specs.items():
        if slot.startswith("validation_dataset") and "max_rows" in spec.signature.options:
            settings[f"{slot}.max_rows"] = 2
    recipe_engine.run(f"smoke/{name}", settings | {key.replace("__", "."): item for key, item in overrides.items()})
    return SimpleNamespace(**vars(Recorder.latest), training=read_jsonl(folder / "training.jsonl"))


def assert_few_waits(trained):
    """The first step is left out, since it also sets up what the others use."""
    _, _, *steps = trained.run.waits
    assert steps
    for noted in steps:
        assert len(noted) <= MOST_WAITS, f"The host waited {len(noted)} times in a step:\n" + "\n".join(noted)
