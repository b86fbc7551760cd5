"""Draws examples/captioned: small pictures of one coloured shape each, with captions made from a template."""

import itertools
import json
import random
from pathlib import Path

from draw_shapes import COLOURS, CORNERS
from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "captioned"
COPIES = {"train": 6, "validation": 1}


def main() -> None:
    chance = random.Random(0)
    for name, copies in COPIES.items():
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        rows = []
        for colour, shape, number in itertools.product(COLOURS, CORNERS, range(copies)):
            image = Image.new("RGB", (32, 32), "white")
            circle = chance.randint(14, 18), chance.randint(14, 18), chance.randint(11, 13)
            ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], fill=colour)
            rows.append({"file_name": f"{colour}_{shape}_{number}.png", "text": f"{colour} {shape}"})
            image.quantize(2).save(FOLDER / name / rows[-1]["file_name"], optimize=True)
        (FOLDER / name / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
