"""Feeds one of our parsers with input that libFuzzer mutates, under a cap on memory and on the time for one input.

A parser may read its input or refuse it with a RecipeError. Anything else is a finding: the first input for each place
that raises is kept in the folder, and the search goes on. An input past a cap ends it. Run it again with the same
folder to go on from what it has learned. It needs the `fuzz` extra.

A target is a module in fuzz_targets/ with `read(data, folder)`, `seeds()` and `WORDS`, which libFuzzer splices in.
"""

import argparse
import importlib
import json
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from time import process_time

TARGETS = sorted(path.stem for path in Path(__file__).with_name("fuzz_targets").glob("[a-z]*.py"))


class Search:
    """Counts the processor's time and not the clock's, so that it may share the machine."""

    def __init__(self, read: Callable[[bytes, Path], None], folder: Path, scratch: Path, seconds: float) -> None:
        self.read, self.folder, self.scratch, self.seconds = read, folder, scratch, seconds
        self.record = folder / "record.json"
        earlier = json.loads(self.record.read_bytes()) if self.record.exists() else {}
        self.inputs, self.spent = earlier.get("inputs", 0), earlier.get("seconds", 0.0)
        self.findings: dict[str, str] = {}
        self.counted_at = process_time()

    def try_one(self, data: bytes) -> None:
        from recipe_engine.errors import RecipeError

        try:
            self.read(data, self.scratch)
        except RecipeError:
            pass
        except Exception as error:
            self._keep(error, data)
        self.inputs += 1
        if process_time() - self.counted_at > 5:
            self._count()

    def _keep(self, error: Exception, data: bytes) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        name = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if name not in self.findings:
            self.findings[name] = str(error)[:200]
            (self.folder / name).write_bytes(data)
            (self.folder / f"{name}.txt").write_text("".join(traceback.format_exception(error)), errors="replace")

    def _count(self) -> None:
        self.spent += process_time() - self.counted_at
        self.counted_at = process_time()
        result = {"seconds": round(self.spent), "inputs": self.inputs, "findings": self.findings}
        self.record.write_text(json.dumps(result, indent=1))
        if self.spent >= self.seconds:
            print(json.dumps(result), flush=True)
            os._exit(bool(self.findings))  # libFuzzer has no way to return.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=30, help="of the processor, earlier searches included")
    parser.add_argument("--to", type=Path, default=Path("outputs/fuzz"), help="gets a folder for each target")
    parser.add_argument("--memory-mib", type=int, default=2048)
    parser.add_argument("--seconds-per-input", type=int, default=20)
    arguments = parser.parse_args()

    import atheris

    with atheris.instrument_imports(include=["recipe_engine", "recipe_components"]):
        target = importlib.import_module(f"fuzz_targets.{arguments.target}")
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    folder = (arguments.to / arguments.target).resolve()
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    flags = {
        "rss_limit_mb": arguments.memory_mib,
        "timeout": arguments.seconds_per_input,
        "dict": folder / "words",
        "artifact_prefix": f"{folder}/",
        "verbosity": 0,
    }
    os.chdir(scratch := tempfile.mkdtemp(dir=folder, prefix="scratch"))
    search = Search(target.read, folder, Path(scratch), 60 * arguments.minutes)
    atheris.Setup([sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())], search.try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
