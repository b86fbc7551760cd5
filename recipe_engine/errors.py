"""The errors that reach a user as a message rather than as a traceback."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

_FILE_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room on that disk, or name a place on another."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check its permissions, or name another place."),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ELOOP, errno.EISDIR, errno.ENOTDIR), "Check the path."),
}
MORE_DETAIL = "Add --traceback to see where it arose."


class RecipeError(Exception):
    """A recipe, its data or its checkpoint was refused. Each problem says where, what, and what to do."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        return "\n".join(self.problems)


class OptionError(RecipeError):
    """A component refuses one of its options; the engine adds the file and line that set it.

    Args:
        option: The argument at fault, or "" for the component as a whole.
        complaint: The rest of a sentence that starts with the option's name.
    """

    def __init__(self, option: str, complaint: str) -> None:
        super().__init__(f"{option} {complaint}".strip())
        self.args = (option, complaint)
        self.option = option
        self.complaint = complaint


class NoEffect(OptionError):
    """What `check_options` yields for an option that another makes void. It is a warning, and the run goes on."""


# As a warning's `extra`, it has the warning shown by whichever rank gives it, and not only by the first.
ABOUT_ONE_RANK = {"is_about_one_rank": True}


class TrainingError(Exception):
    """Training cannot go on, for a reason that a traceback would not make clearer."""


class Signalled(SystemExit):
    """The run has saved and stopped on a signal. Unless this is caught, the program ends as the signal asked."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.status = 128 + signal_number


class Failure(NamedTuple):
    """The first error of a job of several ranks. Each rank's own error carries it, as `first_failure`."""

    rank: int
    node: int
    text: str
    status: int


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence, with a leading space, that names the nearest spelling."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]}?" if nearest else f" {otherwise}".rstrip()


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """Tell by its type or its words. Only CUDA's allocator has a type for it, and not the CPU's, MPS's or cuBLAS's."""
    signs = ("out of memory", "can't allocate memory", "alloc_failed", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def is_contact_lost(error: BaseException) -> bool:
    is_gloos = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return is_gloos or any(kind.__name__ == "DistError" for kind in type(error).__mro__)  # With no import of torch.


def file_problem(error: BaseException) -> str | None:
    """Say in plain words that the system has refused a file, if that is what the error means."""
    if not isinstance(error, OSError) or not (remedy := _FILE_REMEDIES.get(error.errno or 0)):
        return None
    return f"{error.filename or 'A file'} cannot be used: {error.strerror}. {remedy}"


def printable(text: str) -> str:
    """Write out the characters that a terminal would act on, so that text from a file stays text."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
