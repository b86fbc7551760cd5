"""Makes a run's folder, and keeps other jobs out of it."""

import fcntl
import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from recipe_engine.config.changes import START_ANEW
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import RecipeError
from recipe_engine.files import with_home
from recipe_engine.job_variables import local_rank_count
from recipe_engine.ranks import Ranks

log = logging.getLogger(__name__)

_locks: set[int] = set()


def _drop_inherited_locks() -> None:
    """A data worker outlives a killed run by some seconds, and must not keep the next one out meanwhile."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def locked_folder(recipe: Recipe) -> Iterator[Path]:
    """A folder that stays empty is removed again."""
    try:
        path = with_home(recipe.output_dir).resolve() if recipe.output_dir else _new_folder(recipe.path.stem)
        is_ours_to_remove = recipe.output_dir is None or not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        problem = f"output_dir: cannot use {error.filename} as a folder: {error.strerror}. Give another --output_dir."
        raise RecipeError(problem) from error
    _locks.add(descriptor)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise RecipeError(f"{path} is in use by another process. Wait for it to end. {START_ANEW}") from error
        except OSError as error:
            log.warning(f"{path} cannot be locked ({error.strerror}), so make sure that no other run uses it.")
        yield path
    finally:
        _locks.discard(descriptor)
        os.close(descriptor)
        if is_ours_to_remove:
            with suppress(OSError):
                path.rmdir()


def _new_folder(name: str) -> Path:
    stem = Path.cwd() / "outputs" / name / datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    stem.parent.mkdir(parents=True, exist_ok=True)
    while True:
        path = stem.with_name(stem.name + next(suffixes))
        with suppress(FileExistsError):
            path.mkdir()
            return path


def require_shared(path: Path, ranks: Ranks) -> None:
    """Require a folder that all ranks share, since each writes its own part of a checkpoint and reads any part."""
    if local_rank_count() == ranks.count:
        return
    with ExitStack() as stack:
        mark = ranks.from_first(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=path)))
        sees_it = ranks.gather(Path(mark).exists())
    if not all(sees_it):
        raise RecipeError(
            f"output_dir: rank {sees_it.index(False)} does not see the first rank's {path}. "
            "Give an --output_dir on a file system that all nodes share."
        )
