"""Rows with images: their shapes, their files, and what is taught of them."""

import base64
import functools
import http.server
import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from recipe_components.data import ImageTextDataset
from recipe_components.data.image_files import ImageFiles
from recipe_components.models import ByteProcessor
from recipe_engine import RecipeError
from tests.helpers import FORGETFUL, chat, chatml, reasoned, write_jsonl
from tests.vision import noise

COLOURS = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255)}


@pytest.fixture(scope="module")
def processor():
    """An image is four tokens."""
    return ByteProcessor()


@pytest.fixture
def read(processor):
    Path("data").mkdir()
    for name, colour in COLOURS.items():
        Image.new("RGB", (9, 7), colour).save(f"data/{name}.png")

    def dataset(*rows, processor=processor, **options):
        path = write_jsonl(Path("data/rows.jsonl"), rows) if rows else options.pop("path", "data/rows.jsonl")
        return ImageTextDataset(processor=processor, tokenizer=processor.tokenizer, path=path, **options)

    return dataset


def shown(dataset, index=0):
    """With what is taught between ⟦ and ⟧, and each image as its colour between [ and ]."""
    example, tokenizer = dataset[index], dataset.processor.tokenizer
    pairs = zip(example["input_ids"], example["labels"], strict=True)
    text = "".join(tokenizer.decode(token).join("⟦⟧" if label != -100 else ("", "")) for token, label in pairs)
    pixels = example["image_inputs"]["per_image"]["pixel_values"] if "image_inputs" in example else []
    colours = ["rgb"[image.mean((1, 2)).argmax()] for image in pixels]
    text = re.sub("(<image>){4}", lambda _: f"[{colours.pop(0)}]", text.replace("⟧⟦", ""))
    assert not colours
    return text


def parts(*items):
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def image(**fields):
    return {"type": "image", **fields}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": chat(parts("a", image(image="g.png"), "b", image(path="r.png")), "c")}, chatml("a[g]b[r]", "c")),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "b.png"}}], "c")}, chatml("[b]", "c")),
        (
            {"messages": chat(parts(image(), image(url="b.png")), "c", "<image>", "d"), "images": ["r.png", "g.png"]},
            chatml("[r][b]", "c", "[g]", "d"),
        ),
        (
            {
                "image": "r.png",
                "conversations": [{"from": "human", "value": "<image>\na"}, {"from": "gpt", "value": "b"}],
            },
            chatml("[r]\na", "b"),
        ),
        ({"images": [{"path": "b.png"}, "r.png"], "question": "a", "answer": "b"}, chatml("[b][r]a", "b")),
        ({"messages": chat("a", parts("b", image(image="r.png"), "c"))}, chatml("a", "b⟧[r]⟦c")),
        ({"messages": chat(parts("a", image(image="g.png")), "c"), "images": ["g.png"]}, chatml("a[g]", "c")),
        ({"file_name": "g.png", "caption": "a"}, "[g]⟦a<|im_end|>⟧"),
        ({"images": ["g.png", "b.png"], "text": "ab<image>c<image>"}, "a⟦b⟧[g]⟦c⟧[b]⟦<|im_end|>⟧"),
        ({"text": parts("ab", image(image="r.png"), "c")}, "a⟦b⟧[r]⟦c<|im_end|>⟧"),
        ({"texts": [None, "a", None, "b"], "images": ["r.png", None, "b.png", None]}, "[r]⟦a⟧[b]⟦b<|im_end|>⟧"),
        ({"image": "r.png", "prompt": "a<image>b", "completion": "c"}, "a[r]b⟦c<|im_end|>⟧"),
        ({"question": "a", "answer": "b", "images": []}, chatml("a", "b")),
    ],
)
def test_each_shape_of_row_has_its_images_in_their_places_and_none_is_taught(read, row, expected):
    assert shown(read(row)) == expected
    assert "<image>" not in shown(read(train_on="everything"))


def test_a_template_that_knows_no_images_and_one_that_wraps_them_both_work(read):
    plain, wrapping = ByteProcessor(), ByteProcessor()
    plain.tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role + ':' + turn.content }}<|im_end|>{% endfor %}"
    )
    wrapping.tokenizer.chat_template = wrapping.chat_template.replace("'<image>'", "'{<image>}'")
    assert shown(read({"image": "r.png", "question": "a", "answer": "b"}, processor=plain)).startswith("user:[r]a")
    assert shown(read({"image": "r.png", "text": "ab<image>c"}, processor=wrapping)) == "a⟦b⟧{[r]}⟦c<|im_end|>⟧"
    assert shown(read(processor=wrapping, max_length=7)) == "a⟦b⟧"


@pytest.mark.parametrize(
    ("max_length", "expected"),
    [(5, "a⟦b⟧"), (6, "a⟦b⟧[g]"), (7, "a⟦b⟧[g]⟦c⟧"), (10, "a⟦b⟧[g]⟦c⟧"), (11, "a⟦b⟧[g]⟦c⟧[b]")],
)
def test_truncation_keeps_an_image_whole_or_drops_it(read, max_length, expected):
    assert shown(read({"images": ["g.png", "b.png"], "text": "ab<image>c<image>d"}, max_length=max_length)) == expected


def test_truncation_keeps_the_pixels_of_an_image_that_shares_a_token_with_the_next(read):
    spaced = ByteProcessor()
    spaced.tokenizer.add_tokens(["\n\n"])
    spaced.replace_image_token = lambda *args, **kwargs: "\n" + "<image>" * 4 + "\n"
    assert (
        shown(read({"images": ["g.png", "b.png"], "text": "ab<image><image>c"}, processor=spaced, max_length=10))
        == "a⟦b⟧\n[g]"
    )


def test_a_caption_can_be_made_the_reply_to_a_request(read):
    assert shown(read({"image": "r.png", "caption": "b"}, format={"question": "a", "answer": "{caption}"})) == chatml(
        "[r]a", "b"
    )


def test_images_held_in_the_data_are_read_and_held_out_rows_keep_their_own(read):
    import pyarrow.parquet

    contents = {name: Path(f"data/{name}.png").read_bytes() for name in COLOURS}
    url = "data:image/png;base64," + base64.b64encode(contents["g"]).decode()
    assert shown(read({"picture": url, "text": "a"}, image_field="picture")) == "[g]⟦a<|im_end|>⟧"
    rows = [{"image": {"bytes": content, "path": "gone.png"}, "text": name} for name, content in contents.items()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    dataset = read(path="rows.parquet", validation_fraction=0.3)
    found = [shown(own, index) for own in (dataset, dataset.held_out) for index in range(len(own))]
    assert sorted(found) == [f"[{name}]⟦{name}<|im_end|>⟧" for name in "bgr"]


def turned():
    upright, tags = Image.new("RGB", (16, 32), "blue"), Image.Exif()
    upright.paste("red", (0, 0, 16, 16))
    tags[0x0112] = 6
    return upright.transpose(Image.Transpose.ROTATE_90), {"exif": tags, "quality": 100}


def see_through_palette():
    picture = Image.new("P", (16, 32), 1)
    picture.putpalette([0, 0, 0, 9, 200, 9])
    return picture, {"transparency": 1}


@pytest.mark.parametrize(
    ("name", "picture", "options", "top_left"),
    [
        ("a.png", Image.new("L", (16, 32), 77), {}, (77, 77, 77)),
        ("a.png", Image.fromarray(np.full((32, 16), 77 * 257, np.uint16)), {}, (77, 77, 77)),
        ("a.png", Image.new("RGBA", (16, 32), (0, 0, 100, 51)), {}, (204, 204, 224)),
        ("a.png", Image.new("LA", (16, 32), (0, 0)), {}, (255, 255, 255)),
        ("a.png", *see_through_palette(), (255, 255, 255)),
        ("a.webp", Image.new("RGBA", (16, 32), (10, 20, 30, 255)), {"lossless": True}, (10, 20, 30)),
        ("a.jpg", Image.new("CMYK", (16, 32), (255, 0, 0, 0)), {}, (0, 255, 255)),
        ("a.jpg", *turned(), (255, 0, 0)),
    ],
    ids=["gray", "16_bits", "alpha", "gray_alpha", "palette", "webp", "cmyk", "exif"],
)
def test_a_file_is_read_as_upright_rgb(name, picture, options, top_left):
    picture.save(name, **options)
    result = ImageFiles(Path("own"), False, 1000).read(Path(name))
    assert (result.mode, result.size) == ("RGB", (16, 32))
    assert result.getpixel((2, 2)) == pytest.approx(top_left, abs=2)


def test_bad_images_are_named_with_their_lines_also_when_they_have_changed_since_the_cache_was_made(read):
    noise((60, 60)).save("data/cut.png")
    good = {"image": "cut.png", "text": "a"}
    before = read(good).fingerprint
    noise((60, 60), seed=1).save("data/cut.png")
    assert read().fingerprint != before
    Path("data/cut.png").write_bytes(Path("data/cut.png").read_bytes()[:5000])
    with pytest.raises(RecipeError, match=r"rows.jsonl:1: the image .*cut.png cannot be read"):
        read()
    Path("data/text.png").write_text("no image")
    Image.new("1", (9000, 9000)).save("data/huge.png")
    rows = {
        "gone.png does not exist": {"image": "gone.png", "text": "a"},
        "is none of PNG": {"image": "text.png", "text": "a"},
        "over 64,000,000 pixels": {"image": "huge.png", "text": "a"},
        "2 <image> placeholders, and lists 1": {"image": "r.png", "text": "<image><image>"},
        "1 <image> placeholders, and lists 0": {"question": "<image>", "answer": "b"},
        "caption must be text, not a list": {"image": "r.png", "caption": ["a", "b"]},
        "name too long": {"image": "x" * 300, "text": "a"},
        "token for an image, and no image": {"input_ids": [5, 259, 6]},
        "no path, URL or bytes": {"images": [3], "text": "a"},
        "kept for the place of an image": {"text": "a\ue002"},
    }
    with pytest.raises(RecipeError) as refusal:
        read(*rows.values())
    for line, (message, problem) in enumerate(zip(rows, refusal.value.problems, strict=False), 1):
        assert problem.startswith(f"data/rows.jsonl:{line}: ") and message in problem
    assert shown(read(*rows.values(), {"image": "b.png", "text": "a"}, on_bad_row="skip")) == "[b]⟦a<|im_end|>⟧"


def test_a_url_is_fetched_only_if_the_recipe_allows_it_and_then_once(read):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *details):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        row = {"image": f"http://127.0.0.1:{server.server_port}/g.png", "text": "a"}
        with pytest.raises(RecipeError, match="set allow_urls"):
            read(row)
        assert not requests
        assert shown(read(row, row, allow_urls=True), 1) == "[g]⟦a<|im_end|>⟧"
        with pytest.raises(RecipeError, match=r"rows.jsonl:1: .*404"):
            read(row | {"image": row["image"] + "x"}, allow_urls=True)
        server.shutdown()
    assert requests == ["/g.png", "/g.pngx"]


def test_a_json_list_of_captions_is_found_with_its_images_in_another_folder(read):
    Path("captions.json").write_text(json.dumps([{"image": f"{name}.png", "caption": name} for name in "rb"]))
    assert shown(read(path="captions.json", image_dir=Path("data")), 1) == "[b]⟦b<|im_end|>⟧"


def test_each_example_of_a_split_conversation_has_just_the_images_so_far(read):
    processor = ByteProcessor()
    processor.tokenizer.chat_template = FORGETFUL
    dataset = read(reasoned("<image>q", "a", "<image>r", "b") | {"images": ["r.png", "g.png"]}, processor=processor)
    assert [shown(dataset, index) for index in range(len(dataset))] == [
        chatml("[r]q", "<think>why a</think>a").strip(),
        chatml("[r]q", "a", "[g]r", "<think>why b</think>b", untaught=[1]),
    ]
