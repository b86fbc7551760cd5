"""Files that tell a running job to save or to stop."""

from pathlib import Path

from recipe_engine import BaseRecipe, Callback, Void
from recipe_engine.files import with_home


class StopFile(Callback):
    """Save and stop when a file appears.

    Args:
        path: Relative paths start at the run's folder. There the file is removed, so that the run can be resumed.
            Elsewhere it is left, since other runs may be watching it.
    """

    def __init__(self, output_dir: Path, path: Path = Path("STOP")) -> None:
        self.path = (output_dir / with_home(path)).resolve()

    def after_step(self, run: BaseRecipe) -> None:
        if self.path.exists():
            run.step_scheduler.stop(f"{self.path} appeared")
            if self.path.is_relative_to(run.output_dir):
                self.path.unlink(missing_ok=True)


class SaveFile(Callback):
    """Save and go on when a file appears. The file is removed.

    Args:
        path: Relative paths start at the run's folder.
    """

    void_options = (
        Void(
            "path",
            when=lambda options, recipe: "checkpoint" in recipe.turned_off,
            reason="when checkpoint is null, since nothing is saved. Remove one of the two.",
        ),
    )

    def __init__(self, output_dir: Path, path: Path = Path("SAVE")) -> None:
        self.path = output_dir / with_home(path)

    def after_step(self, run: BaseRecipe) -> None:
        if self.path.exists():
            run.step_scheduler.request("save")
            self.path.unlink(missing_ok=True)
