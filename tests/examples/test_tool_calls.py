import json
import runpy
import shutil
from pathlib import Path

from tests.helpers import ROOT, read_jsonl

FOLDER = ROOT / "examples/tool_calls"


def test_the_bundled_rows_are_what_their_script_writes():
    runpy.run_path(shutil.copy(FOLDER / "make_rows.py", "."), run_name="__main__")
    for name in ("train.jsonl", "validation.jsonl", "tools.json"):
        assert Path(name).read_bytes() == (FOLDER / name).read_bytes()


def test_no_held_out_request_or_text_argument_is_trained_on():
    training = (FOLDER / "train.jsonl").read_text()
    for request, reply in (row["messages"] for row in read_jsonl(FOLDER / "validation.jsonl")):
        texts = [value for value in reply["tool_calls"][0]["function"]["arguments"].values() if isinstance(value, str)]
        assert not any(json.dumps(text) in training for text in (request["content"], *texts))
