import itertools

import pytest

from tests import groups


@pytest.fixture
def learn(train, saved_model, tmp_path):
    """Runs one of `groups.CASES` with overrides. The result's `drawn` has the replies of each set of rollouts."""
    numbers = itertools.count()

    def run(name="usual", architecture="llama", **overrides):
        settings = groups.learning(saved_model(architecture), name) | overrides
        (file := tmp_path / f"drawn{next(numbers)}.jsonl").touch()
        result, drawn = groups.drawn_in(lambda: train(**settings), file)
        result.drawn = drawn
        return result

    return run
