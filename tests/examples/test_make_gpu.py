"""What `make gpu` does with its parts, here with parts that need no GPU."""

import gpu
import pytest


def test_one_file_has_every_parts_outcome_and_a_killed_part_leaves_nothing(monkeypatch, tmp_path):
    slow = "import tempfile, time; print(tempfile.mkdtemp()); time.sleep(60)"
    codes = {"slow": slow, "wrong": "1 / 0", "right": "print(6 * 7)"}
    parts = {name: gpu.Part(name, 2 if name == "slow" else 60, ["-c", code]) for name, code in codes.items()}
    monkeypatch.setattr(gpu, "parts", lambda gib: parts)
    monkeypatch.setattr(gpu, "card_gib", lambda: 80)
    monkeypatch.setattr("sys.argv", ["gpu.py"])
    with pytest.raises(SystemExit, match=r"Not passed: slow, wrong\."):
        gpu.main()
    _, slow, wrong, right = (tmp_path / "outputs/gpu.md").read_text().split("## ")
    assert "ran out of time" in slow and not (tmp_path / slow.split("```")[1].strip()).exists()
    assert "failed with status 1" in wrong and "ZeroDivisionError" in wrong
    assert "passed" in right and "42" in right
