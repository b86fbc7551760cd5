"""Every optimizer against values from its authors' code."""

import functools
import os

import pytest
import torch

from tests.components.parallel.launching import environment, finish, start, torchrun
from tests.helpers import assert_identical
from tests.reference_values import CASES, FOLDER, weights_of


@pytest.fixture(scope="module")
def of_two_ranks(tmp_path_factory):
    @functools.cache
    def launch():
        folder, variables = tmp_path_factory.mktemp("vectors"), environment() | {"OPTIMIZER_VECTORS": os.fspath(FOLDER)}
        process = start(*torchrun(2), "-m", "tests.reference_values", cwd=folder, env=variables)
        output = finish(process)
        assert process.returncode == 0, output
        return [torch.load(folder / f"rank_{rank}.pt") for rank in range(2)]

    return launch


@pytest.mark.parametrize("name", CASES)
def test_reference_values(name, of_two_ranks):
    document, case = CASES[name]
    if document["ranks"] == 1:
        ours = weights_of(name)
    else:
        ours, others = (own[name] for own in of_two_ranks())
        assert_identical(ours, others)
    for weights, after in zip(ours, case["weights"], strict=True):
        for key, weight in weights.items():
            expected, initial = torch.tensor(after[key]), torch.tensor(document["init"][key])
            allowed = document["tolerance"] * (expected - initial).norm() + 1e-6 * expected.norm()
            assert (weight - expected).norm() <= allowed, key


def test_there_are_reference_values():
    assert CASES, f"{FOLDER} holds none"
