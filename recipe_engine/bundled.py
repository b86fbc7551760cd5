"""The recipes and example files that ship with the package."""

from pathlib import Path

from recipe_engine.errors import RecipeError, suggest
from recipe_engine.files import with_home


def bundled_root() -> Path:
    package = Path(__file__).resolve().parent
    # An editable install also copies these files, and that copy goes stale, so a checkout is read in place.
    return package / "_bundled" if (package / "_bundled").is_dir() else package.parent


def bundled_recipes() -> dict[str, Path]:
    folder = bundled_root() / "recipes"
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def recipe_name(typed: str | Path) -> str:
    return Path(typed).as_posix().removeprefix("recipes/").removesuffix(".yaml")


def find_recipe(typed: str | Path, start: Path = Path()) -> Path:
    """The file as typed, from `start`, or else the bundled recipe of that name."""
    path = start / with_home(typed)
    if path.is_file():
        return path
    bundled = bundled_recipes()
    if recipe_name(typed) in bundled:
        return bundled[recipe_name(typed)]
    if (path / "recipe.yaml").is_file():
        raise RecipeError(f"{typed} is a folder, not a recipe. Did you mean {path / 'recipe.yaml'}?")
    nearby = [*map(str, path.parent.glob("*.y*ml")), *(f"recipes/{name}.yaml" for name in bundled), *bundled]
    hint = suggest(str(typed), nearby, "`recipe-run list` shows the bundled ones.")
    raise RecipeError(f"{typed}: there is no such recipe.{hint}")
