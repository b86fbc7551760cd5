import pytest

from tests.conftest import PAIRS


@pytest.fixture
def rows():
    return [{"question": question, "answer": answer} for question, answer in PAIRS]


@pytest.fixture
def mapping(saved_model, rows):
    """The `recipe` fixture as a program would write it."""
    return {
        "device": "cpu",
        "model": {"pretrained_model_name_or_path": saved_model()},
        "tokenizer": {"_target_": "recipe_components.models.ByteTokenizer"},
        "dataset": {"rows": rows},
        "dataloader": {"shuffle": False},
        "optimizer": {"lr": 1e-2},
        "step_scheduler": {"global_batch_size": 4, "local_batch_size": 2, "max_steps": 3},
    }
