"""The ways in which a picture arrives, the pictures that users have, and their mistakes."""

import base64
import io
import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from specdec import LLM, SpecdecError
from specdec.frontend.images import MAX_PIXELS, as_rgb, decode_data_url
from specdec.frontend.preflight import Preflight
from tests.support import cli, eagle, training, vision
from tests.support.engine import greedy
from tests.support.models import token_ids
from tests.support.vision import IMAGE, picture, prompt

PICTURE = picture(2, 3)


def saved(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def claiming(width, height):
    """A small PNG whose header states this size, so that decoding it would fail in another way."""
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


@pytest.fixture(scope="module")
def folder(seeing):
    return seeing()[0]


@pytest.fixture(scope="module")
def llm(folder, backend_name):
    options = {"dtype": "float32", "memory_utilization": 0.5, "graph_config": {"mode": "none"}}
    with LLM(folder, backend=backend_name, **options) as llm:
        yield llm


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def test_every_way_in_gives_the_same_answer(llm, seeing):
    text, data = "user: |~}What?assistant:", url(saved(PICTURE))
    ways = [
        {"prompt_token_ids": list(text.encode()), "multi_modal_data": {"image": [PICTURE]}},
        {"prompt": text, "multi_modal_data": {"image": PICTURE}},
        {"messages": [{"role": "user", "content": "|~}What?"}], "multi_modal_data": {"image": [PICTURE]}},
        asking({"type": "image", "image": PICTURE}),
        asking({"type": "image_url", "image_url": {"url": data, "detail": "auto"}}),
        asking({"type": "image_url", "image_url": data}),
        asking({"type": "image_pil", "image_pil": PICTURE}),
        asking({"type": "image"}) | {"multi_modal_data": {"image": np.asarray(PICTURE)}},
    ]
    params = greedy(4, logprobs=3)
    seeing()[1].check(ways[:1] * 9, llm.generate(ways, params) + llm.chat(ways[3]["messages"], params))
    assert ways[0]["prompt_token_ids"].count(IMAGE) == 1, "the caller's list is not expanded"


def test_the_processors_template_wins_over_the_tokenizers(copy):
    (copy / "chat_template.jinja").write_text("{{ messages[0].content | string }}")
    (copy / "chat_template.json").write_text(json.dumps({"chat_template": vision.TEMPLATE}))
    assert Preflight({"model": copy}).encode(asking({"type": "image", "image": PICTURE})).count(IMAGE) == 6


def test_the_command_line(llm, folder, backend_name, tmp_path):
    paths = [tmp_path / "one.png", tmp_path / "two.bmp"]
    for path, image in zip(paths, images := [PICTURE, picture(3, 1)], strict=True):
        image.save(path)
    expected = llm.generate(asking(*({"type": "image", "image": image} for image in images)), greedy(4))
    start = "generate", "--model", folder, "--backend", backend_name, "--dtype", "float32", "--json"
    start += "--temperature", 0, "--max-tokens", 4, "--image", paths[0]
    for text in (["--chat", "--prompt", "What?"], ["--prompt", "user: |~}|~}What?assistant:"]):
        assert [cli.run(*start, "--image", paths[1], *text).records[0]["token_ids"]] == token_ids(expected)
    for more, cause in [
        (["--prompt", "What?"], "0 image placeholder"),
        (["--prompt", "~~", "--image", tmp_path / "absent.png"], "absent.png: No such file"),
        (["--prompt", "~~", "--image", folder / "config.json"], "config.json is unreadable"),
        (["--input", paths[0]], "--image goes with --prompt"),
    ]:
        run = cli.run(*start, *more)
        assert run.status and cause in run.err and not run.out


def test_bench_puts_a_picture_before_each_prompt(folder, tiny, backend_name, monkeypatch):
    monkeypatch.setattr("specdec.bench.sweep.read_bandwidth", lambda backend: 1e9)
    start = "bench", "--backend", backend_name, "--prompt-tokens", 5, "--max-tokens", 4, "--repeats", 1, "--json"
    assert json.loads(cli.run(*start, "--model", folder, "--image-size", "32x24").out)["mean_prompt_tokens"] == 5 + 12
    assert "takes no images" in cli.run(*start, "--model", tiny, "--image-size", "32x24").err
    assert "such as 640x480" in cli.run(*start, "--model", folder, "--image-size", "32").err


def test_a_head_is_trained_on_text_and_then_drafts_after_an_image(make_llm, backend_name, tmp_path):
    folder = vision.make_vision(tmp_path / "model", "qwen3_vl", {"num_hidden_layers": 8})
    data = training.write_prompts(tmp_path / "data.jsonl", [{"prompt_token_ids": [at, 2, 3]} for at in range(24)])
    training.train(folder, tmp_path / "head", backend_name, passes=1, data=data)
    llm, given = (
        make_llm(folder, sanitize=False, speculative_config=eagle.drafting(tmp_path / "head")),
        prompt((2, 3), 2),
    )
    vision.Oracle(folder).check([given], llm.generate(given, greedy(5)))


def test_each_kind_of_picture_is_read_as_a_viewer_shows_it(llm):
    pixels = np.zeros((16, 24, 3), np.uint8)
    pixels[:8], pixels[:, :8] = (255, 0, 0), 255
    upright, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6
    grey, clear = upright.convert("L"), np.dstack([pixels, np.full((16, 24), 255, np.uint8)])
    clear[:, :8] = 0, 0, 255, 0
    palette = Image.fromarray(np.where(clear[..., 3], clear[..., 0] // 255, 2).astype(np.uint8))
    palette.putpalette([0, 0, 0, 255, 0, 0, 0, 0, 255])
    for data, mode, shown in [
        (saved(grey), "L", grey),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), "I;16", grey),
        (saved(grey.convert("LA")), "LA", grey),
        (saved(Image.fromarray(clear)), "RGBA", upright),
        (saved(palette, transparency=2), "P", upright),
        (saved(upright, "GIF"), "P", upright),
        (saved(upright.convert("CMYK"), "TIFF"), "CMYK", upright),
        (saved(upright.rotate(90, expand=True), exif=exif), "RGB", upright),
    ]:
        for image in (Image.open(io.BytesIO(data)), decode_data_url(url(data))):
            assert image.mode == mode and as_rgb(image).tobytes() == shown.convert("RGB").tobytes()
        given, plain = llm.generate([prompt(image, 1), prompt(shown.convert("RGB"), 1)], greedy(2))
        assert token_ids([given]) == token_ids([plain])
    jpeg = Image.open(io.BytesIO(saved(upright.rotate(90, expand=True).convert("CMYK"), "JPEG", exif=exif)))
    assert np.abs(np.asarray(as_rgb(jpeg), float) - pixels).mean() < 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_every_exif_orientation(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        given, same = (Image.open(io.BytesIO(saved(PICTURE, kind, exif=exif))) for _ in range(2))
        assert np.array_equal(as_rgb(given), ImageOps.exif_transpose(same))


def test_malformed_exif_tags_do_not_make_a_picture_unreadable():
    turned, resolution_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    tags = b"II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    for exif, shown in [(tags, PICTURE.rotate(-90, expand=True)), (b"no tags at all", PICTURE)]:
        assert np.array_equal(as_rgb(decode_data_url(url(saved(PICTURE, exif=b"Exif\0\0" + exif)))), shown)


@pytest.mark.parametrize(
    "stated",
    [
        {"min_pixels": 64, "max_pixels": 256},
        {"max_pixels": 256.0, "size": {"shortest_edge": 64, "longest_edge": 6400}},
        {"size": {"min_pixels": 64, "max_pixels": 256}},
        {"size": {"longest_edge": 256, "max_pixels": 6400, "height": None}},
    ],
)
def test_each_spelling_of_the_processors_bounds(copy, stated):
    (copy / "preprocessor_config.json").write_text(json.dumps(stated))
    assert Preflight({"model": copy}).encode(prompt(Image.new("RGB", (64, 64)))) == [IMAGE] * 4


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (prompt([IMAGE], 2), r"1 image placeholder\(s\) \(token 126, ~\) but 0 image"),
        (prompt([IMAGE], PICTURE), r"2 image placeholder.* but 1 image"),
        ({"prompt": "none", "multi_modal_data": {"image": [PICTURE]}}, r"0 image placeholder.* but 1 image"),
        (prompt(PICTURE, "cat.png"), "Image 2 must be a PIL image"),
        (prompt(np.zeros((3, 8, 8), np.uint8)), r"Image 1 is an array of uint8 with shape \(3, 8, 8\)"),
        (prompt(np.zeros((8, 8, 3))), "Image 1 is an array of float64"),
        (prompt(np.zeros((0, 8, 3), np.uint8)), "Image 1 is empty"),
        (asking({"type": "image"}), "1 image placeholder.* but 0 image"),
        (asking({"type": "image", "image": __file__}), "paths and URLs are never opened"),
        (asking({"type": "image_url", "image_url": {"url": "cat.png"}}), "must be the image itself"),
        (asking({"type": "image_url", "image_url": {"url": 3}}), "must be a non-empty string"),
        (asking({"type": "video", "video": PICTURE}), "text, image and image_url parts"),
        (asking({"type": "image", "image": PICTURE}) | {"multi_modal_data": {"image": PICTURE}}, "not in both"),
        ({"prompt": "~", "multi_modal_data": {"video": [PICTURE]}}, "multi_modal_data key 'video'"),
        ({"prompt": "~", "multi_modal_data": [PICTURE]}, "must be a mapping"),
        (prompt(Image.open(io.BytesIO(saved(PICTURE)[:200]))), "Image 1 is unreadable: .*truncated"),
        (prompt(Image.open(io.BytesIO(claiming(8000, 8000)))), f"8000 x 8000 pixels.* {MAX_PIXELS:,}"),
        (prompt(Image.new("RGB", (0, 5))), "Image 1 is empty"),
        (prompt(Image.new("RGB", (201, 1))), "Image 1 is too thin"),
        (prompt(*[(6, 6)] * 4), "too long: it has 144 tokens with the 36 of image 4"),
    ],
)
def test_a_bad_prompt_names_its_cause(llm, given, cause):
    with pytest.raises(SpecdecError, match=cause):
        llm.generate(given)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("data:image/png,abc", "must be the image itself"),
        ("data:image/png;base64,é!", "not valid base64"),
        (url(b""), "none of PNG"),
        (url(saved(PICTURE, "PPM")), "none of PNG"),
        (url(saved(PICTURE)[:200]), "unreadable: .*truncated"),
        *((url(claiming(side, side)), f"too large.* {MAX_PIXELS:,}") for side in (8000, 10_000, 100_000)),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("error")
def test_a_bad_data_url_names_its_cause(given, cause):
    with pytest.raises(SpecdecError, match=cause):
        decode_data_url(given)


def test_a_text_model_refuses_images(tiny):
    preflight = Preflight({"model": tiny})
    for given in (prompt(PICTURE), asking({"type": "image", "image": PICTURE})):
        with pytest.raises(SpecdecError, match="is a text model, so it takes no images"):
            preflight.encode(given)
    assert preflight.encode(prompt([IMAGE])) == [IMAGE]


@pytest.mark.parametrize(
    ("file", "path", "value", "cause"),
    [
        ("config", "text_config.rope_parameters.mrope_section", [1, 1, 1], "does not share 4 rotary frequencies"),
        ("config", "vision_config.out_hidden_size", 48, "out_hidden_size is 48, not 32"),
        ("config", "vision_config.depth", 3, r"missing the tensor model\.visual\.blocks\.2"),
        ("config", "vision_config.depth", 1, r"does not call for: visual\.blocks\.1"),
        ("config", "vision_config.hidden_act", "none", "vision_config cannot be used"),
        ("preprocessor_config", "patch_size", 14, "patch_size is 14, and the vision_config has 4"),
        ("preprocessor_config", "image_mean", [1, 2], "image processor's config .* cannot be used"),
        ("preprocessor_config", "size.longest_edge", 0, "longest_edge must be an integer"),
    ],
)
def test_a_bad_checkpoint_is_refused_at_load(make_llm, copy, file, path, value, cause):
    section = config = json.loads((copy / f"{file}.json").read_text())
    *outer, key = path.split(".")
    for name in outer:
        section = section[name]
    section[key] = value
    (copy / f"{file}.json").write_text(json.dumps(config))
    with pytest.raises(SpecdecError, match=cause):
        make_llm(copy)


@pytest.mark.slow
def test_a_text_model_imports_no_tower(tiny):
    script = (
        "import sys, specdec; specdec.LLM(sys.argv[1], backend='cpu');"
        "print([name for name in sys.modules if 'modeling_qwen' in name or name.endswith('pil_qwen2_vl')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny], text=True).strip() == "[]"
