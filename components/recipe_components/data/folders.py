"""Lists the files of folders and patterns, and names those that are passed over."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from recipe_engine.errors import some

_MOST_NAMES_SHOWN = 20
_TOOL_FOLDERS = (".git", ".hg", ".svn", ".ipynb_checkpoints", "__MACOSX", "__pycache__")
# Documents about the data, and what macOS, Windows, Spark and Excel leave beside it.
_HARMLESS_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice)([-_.][\w-]+)?\.(md|rst|txt|html|pdf)|readme|licen[cs]e(-[\w.-]+)?|copying|notice"
    r"|\._.*|thumbs\.db|desktop\.ini|_success|~\$.*",
    re.IGNORECASE,
)
_HARMLESS = ""


class FileListing:
    """Finds one data set's files, and remembers why it passed over each of the others.

    Args:
        is_wanted: Whether a file's name is that of a kind that the data set reads.
        kinds: Those kinds, for a message.
        is_used_otherwise: Whether a file needs no mention, as with the images that rows name.
        remedy: How to have a file read that a folder's listing leaves out.
    """

    def __init__(
        self,
        is_wanted: Callable[[Path], object],
        kinds: str,
        is_used_otherwise: Callable[[Path], bool] = lambda file: False,
        remedy: str = "list them in `path`",
    ) -> None:
        self.is_wanted, self.kinds, self.is_used_otherwise, self.remedy = is_wanted, kinds, is_used_otherwise, remedy
        self._reasons: dict[Path, str] = {}

    def files_at(self, path: Path) -> list[Path]:
        """Return a file, those of a pattern, or a folder's wanted ones. Part-2 comes before part-10."""
        if path.exists() and not path.is_dir():
            return [path] if path.is_file() else []
        return sorted(self._in_folder(path) if path.is_dir() else self._matching(path), key=_natural_order)

    def pass_over(self, files: Iterable[Path], reason: str) -> None:
        """Record files that are not read. The reason is the rest of a sentence after "because", and a remedy."""
        self._reasons.update(dict.fromkeys(files, reason))

    def excuse(self, read: Sequence[Path]) -> None:
        """Forget what one path passed over and another has read, under whichever name."""
        if self._reasons:
            reached = {os.path.realpath(path) for path in read}
            self._reasons = {
                path: reason for path, reason in self._reasons.items() if os.path.realpath(path) not in reached
            }

    @property
    def warnings(self) -> list[str]:
        return [
            f"not read: {names}, because {reason}"
            for reason, names in self._names_by_reason().items()
            if reason != _HARMLESS
        ]

    @property
    def summary(self) -> str:
        """A sentence to append to the data set's summary, or nothing."""
        names = self._names_by_reason().get(_HARMLESS)
        return f" Passed over as not data: {names}." if names else ""

    def _names_by_reason(self) -> dict[str, str]:
        names = defaultdict(list)
        for path in sorted(self._reasons, key=_natural_order):
            name = short_name(path)
            names[self._reasons[path]].append(name if name.isprintable() else ascii(name))
        return {reason: some(own, _MOST_NAMES_SHOWN) for reason, own in names.items()}

    def _matching(self, pattern: Path) -> Iterator[Path]:
        matched = [Path(name) for name in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
        entered = {path.parent for path in matched}
        for path in matched:
            if path.is_dir():
                if path not in entered and self._may_hold_data(path):
                    self.pass_over([path], f"a pattern takes files and not folders. To read them, {self.remedy}.")
            elif _is_excel_lock(path):
                self.pass_over([path], _HARMLESS)
            elif path.is_file():
                yield path
            else:
                self._pass_over_broken(path)

    def _in_folder(self, top: Path) -> Iterator[Path]:
        def note_unlisted(error: OSError) -> None:
            self.pass_over(
                [Path(error.filename)], f"they cannot be opened ({error.strerror}). Check who may read them."
            )

        for parent, folders, names in os.walk(top, onerror=note_unlisted):
            for folder in [Path(parent, name) for name in folders]:
                if not self._enters(folder):
                    folders.remove(folder.name)
            yield from (file for name in names if self._takes(file := Path(parent, name), top))

    def _enters(self, folder: Path) -> bool:
        if folder.name in _TOOL_FOLDERS:
            self.pass_over([folder], _HARMLESS)
            return False
        if folder.is_symlink() and self._may_hold_data(folder):
            self.pass_over([folder], f"links to folders are not followed. To read them, {self.remedy}.")
        return not folder.is_symlink()

    def _may_hold_data(self, folder: Path) -> bool:
        """Tell whether a folder has anything but files that are used otherwise. Links in it may lead to anything."""
        return any(
            any(Path(parent, name).is_symlink() for name in folders)
            or not all(self.is_used_otherwise(Path(parent, name)) for name in names)
            for parent, folders, names in os.walk(folder)
        )

    def _takes(self, file: Path, top: Path) -> bool:
        parts, is_wanted = file.relative_to(top).parts, self.is_wanted(file)
        is_set_aside = any(part[0] in "._" for part in parts)
        is_about_data = file.stem.lower() in ("readme", "license")
        if is_wanted and not (is_set_aside or is_about_data or _is_excel_lock(file)) and os.path.isfile(file):  # noqa: PTH113 (Path's raises in a folder that may be listed but not entered)
            return True
        hidden = next((index for index, part in enumerate(parts) if part[0] == "."), None)
        if self.is_used_otherwise(file):
            pass
        elif _HARMLESS_NAME.fullmatch(file.name):
            self.pass_over([file], _HARMLESS)
        elif hidden is not None and not is_wanted:
            self.pass_over([top.joinpath(*parts[: hidden + 1])], _HARMLESS)
        elif not os.path.isfile(file):  # noqa: PTH113
            self._pass_over_broken(file)
        elif not is_wanted:
            self.pass_over([file], f"only {self.kinds} are read. Convert them, or keep them out of `path`.")
        elif is_set_aside:
            self.pass_over(
                [file], f"their names, or their folders', start with _ or a dot. To read them, {self.remedy}."
            )
        else:
            self.pass_over([file], f"they are named like a README or a licence. To read them, {self.remedy}.")
        return False

    def _pass_over_broken(self, path: Path) -> None:
        self.pass_over([path], "they are broken links, or not ordinary files. Mend or remove them.")


def short_name(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _is_excel_lock(file: Path) -> bool:
    return file.name.startswith("~$") and file.suffix.lower().startswith(".xls")


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
