"""A run shares its process with the program, and with other runs."""

import gc
import logging
import random
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from recipe_engine import Callback, load_recipe, run
from recipe_engine.rng import Generators, fingerprint
from tests.helpers import assert_identical, result_weights

DRAWING = {"model.config.attention_dropout": 0.3, "peft": {"rank": 2, "dropout": 0.2}, "dataloader.shuffle": True}
UNUSUAL = {"seed": 1, "kernels": {"num_threads": 2, "deterministic": True}, "swap": True, "precision": "bf16"}


def test_a_run_after_beside_or_around_another_gives_the_weights_that_it_gives_alone(mapping):
    class Nests(Callback):
        def after_step(self, _):
            run(mapping, {"seed": 5, "step_scheduler.max_steps": 1})

    alone = result_weights(run(mapping, DRAWING).output_dir)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda own: run(mapping, DRAWING | own), [UNUSUAL, {}, {"callbacks.nests": Nests}]))
    assert len({result.output_dir for result in results}) == 3
    for result in results[1:]:
        assert_identical(result_weights(result.output_dir), alone)


def process_state():
    loggers = map(logging.getLogger, ("", "recipe_engine", "recipe_components", "transformers", "huggingface_hub"))
    return {
        "draws": fingerprint(Generators().state_dict()),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "signals": list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1))),
        "logging": [(own.level, list(own.handlers), own.propagate) for own in loggers],
        "streams": (sys.stdout, sys.stderr),
    }


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_leaves_the_process_as_it_found_it_and_says_each_thing_once(fails, mapping, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    random.random(), np.random.rand(), torch.rand(1)
    before = process_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            run(mapping, UNUSUAL | {"callbacks.raise": {"_target_": "tests.parts.Raise", "step": 2}})
    else:
        run(mapping, UNUSUAL).export("exported")
    assert process_state() == before
    assert capsys.readouterr().err.count("dataset: 7 rows") == 1


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_neither_a_result_nor_an_interrupt_keeps_the_model_in_memory(is_interrupted, mapping, monkeypatch):
    weights = []

    class Notes(Callback):
        def after_step(self, run):
            weights.extend(map(weakref.ref, run.model.parameters()))
            if is_interrupted:
                raise KeyboardInterrupt

    monkeypatch.setattr("recipe_engine.in_program._BYTES_WORTH_FREEING", -(2**60))
    gc.disable()
    try:
        kept = run(mapping, {"peft": True, "activation_checkpointing": True, "callbacks.notes": Notes})
    except KeyboardInterrupt as error:
        kept = error
    finally:
        gc.enable()
    assert isinstance(kept, KeyboardInterrupt) == is_interrupted
    assert weights and not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("target", ["beside.py:made", "beside.made", "parts.beside.made"])
def test_each_recipe_gets_the_code_beside_it_as_it_is_now(target, recipe, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def made_in(folder, value=None):
        if value:
            Path(folder, "parts").mkdir(parents=True, exist_ok=True)
            for file in ("beside.py", "parts/beside.py"):
                Path(folder, file).write_text("import its_helper\ndef made(): return its_helper.VALUE")
            Path(folder, "its_helper.py").write_text(f"VALUE = {value}")
            Path(folder, "own.yaml").write_text(f"_base_: {recipe}\ncallbacks: {{own: {{_target_: '{target}'}}}}")
        return load_recipe(f"{folder}/own.yaml").specs["callbacks.own"].target

    assert [made_in("a", 1)(), made_in("b", 2)(), made_in("a")(), made_in("a", 3)()] == [1, 2, 1, 3]
    assert made_in("a") is made_in("a")
