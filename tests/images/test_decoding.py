"""Image files as people send them, and the data URLs and paths that they come by."""

import base64
import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from manyrail import RequestError, SettingsError
from manyrail.media.data_urls import read_data_url
from manyrail.media.decoding import decode_image, open_image
from manyrail.media.local_files import LocalFiles, file_url_to_path
from tests.images.media import encoded

MAX_PIXELS = 1 << 20
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8))
ORANGE = Image.new("RGB", (16, 16), (250, 120, 10))
BLUE = Image.new("RGB", (16, 16), "blue")
WHITE = [255, 255, 255]


def pixels(source):
    image = decode_image(source, MAX_PIXELS)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def row(mode, *values):
    image = Image.new(mode, (len(values), 1))
    for x, value in enumerate(values):
        image.putpixel((x, 0), value)
    return image


def palette_row():
    image = row("P", 0, 1)
    image.putpalette([10, 20, 30, 0, 0, 0])
    return image


def png_claiming(width, height):
    """A PNG whose header gives this size, with one pixel of data."""
    data = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("image", "format", "options"),
    [
        (ORANGE, "JPEG", {}),
        (ORANGE, "JPEG", {"progressive": True}),
        (ORANGE.convert("CMYK"), "JPEG", {}),
        (ORANGE, "WEBP", {}),
        (ORANGE, "WEBP", {"save_all": True, "append_images": [BLUE], "lossless": True}),
        *(
            (ORANGE, format, {"save_all": True, "append_images": [BLUE]})
            for format in ("MPO", "GIF", "PNG")
        ),
    ],
)
def test_each_format_gives_its_first_frame(image, format, options):
    assert np.abs(pixels(encoded(image, format, **options)) - np.asarray(ORANGE)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_the_image_as_pillow_does(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encoded(NOISE, format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[0] == (40 if 5 <= orientation <= 8 else 24)
    assert np.array_equal(pixels(data), expected)
    assert np.array_equal(pixels(Image.open(io.BytesIO(data))), expected)


def test_broken_exif_is_ignored():
    assert np.array_equal(pixels(encoded(NOISE, exif=b"Exif\0\0garbage!")), NOISE)


@pytest.mark.parametrize(
    ("image", "format", "options", "expected"),
    [
        (row("RGBA", (9, 9, 9, 0), (0, 0, 255, 51)), "PNG", {}, [WHITE, [204, 204, 255]]),
        (row("RGBA", (9, 9, 9, 0), (1, 2, 3, 255)), "WEBP", {"lossless": True}, [WHITE, [1, 2, 3]]),
        (row("LA", (0, 0), (7, 255)), "PNG", {}, [WHITE, [7] * 3]),
        (palette_row(), "PNG", {}, [[10, 20, 30], [0] * 3]),
        (palette_row(), "GIF", {"transparency": 1}, [[10, 20, 30], WHITE]),
        (palette_row(), "PNG", {"transparency": b"\xff\x33"}, [[10, 20, 30], [204] * 3]),
        (row("RGB", (1, 2, 3), (1, 2, 4)), "PNG", {"transparency": (1, 2, 3)}, [WHITE, [1, 2, 4]]),
        (row("L", 5, 6), "PNG", {"transparency": 5}, [WHITE, [6] * 3]),
        (row("1", 0, 1), "PNG", {}, [[0] * 3, WHITE]),
        (row("I;16", 0, 257 * 100, 65535), "PNG", {}, [[0] * 3, [100] * 3, WHITE]),
        (row("I;16", 1000, 1001), "PNG", {"transparency": 1000}, [WHITE, [4] * 3]),
    ],
)
def test_modes_and_transparency(image, format, options, expected):
    data = encoded(image, format, **options)
    assert pixels(data)[0].tolist() == expected
    assert pixels(Image.open(io.BytesIO(data)))[0].tolist() == expected


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (row("I;16B", 257 * 100), [100] * 3),
        (row("La", (0, 0)), WHITE),
        (row("RGBa", (0, 0, 51, 51)), [204, 204, 255]),
        (row("HSV", (0, 255, 255)), [255, 0, 0]),
    ],
)
def test_modes_that_only_a_program_gives(image, expected):
    assert pixels(image)[0, 0].tolist() == expected


def test_threads_may_share_an_image_that_is_not_read_yet():
    large = NOISE.resize((600, 600))
    shared = Image.open(io.BytesIO(encoded(large, compress_level=1)))
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(each, large) for each in pool.map(pixels, [shared] * 4))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused_and_a_damaged_one_raises_nothing_else(format):
    data = encoded(NOISE, format)
    for length in (0, 3, 20, len(data) // 2, len(data) - 40):
        with pytest.raises(RequestError, match="broken"):
            pixels(data[:length])
    random = np.random.default_rng(0)
    num_refused = 0
    for position in range(80):
        try:
            pixels(data[:position] + random.bytes(2) + data[position + 2 :])
        except RequestError:
            num_refused += 1
    assert num_refused


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        *((encoded(NOISE, format), "not a JPEG") for format in ("BMP", "TIFF", "EPS", "ICO")),
        (b"<svg/>", "not a JPEG"),
        (png_claiming(1025, 1024), "1025 x 1024 pixels, but the limit is 1048576"),
        (png_claiming(60_000, 60_000), "max_image_pixels"),
        (png_claiming(1, 70_000), "each side"),
        (encoded(NOISE, "JPEG", progressive=True) + b"\xff\xda" * 500, "500 scans"),
        (Image.new("1", (1025, 1024)), "max_image_pixels"),
        (Image.new("RGB", (0, 3)), "each side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_header_alone_refuses(source, cause):
    with pytest.raises(RequestError, match=cause):
        open_image(source, MAX_PIXELS)


def test_floats_are_refused_since_their_range_is_unknown():
    with pytest.raises(RequestError, match="mode F"):
        pixels(row("F", 0.5))


FILE = np.random.default_rng(0).bytes(100_000)
BASE64 = base64.b64encode(FILE).decode()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{BASE64}",
        f"DATA:application/octet-stream;charset=utf-8;BASE64, {BASE64}\n",
        f"data:;base64,{BASE64.rstrip('=')}",
        "data:image/png;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(FILE).decode(),
        "data:image/png;base64," + quote(BASE64, safe=""),
        "data:image/png;base64," + "".join(f"%{ord(digit):02X}" for digit in BASE64),
    ],
    ids=["plain", "capitals", "unpadded", "wrapped", "url-safe", "quoted", "all quoted"],
)
def test_data_urls(url):
    assert read_data_url(url, len(FILE)) == FILE
    with pytest.raises(RequestError, match="max_image_bytes"):
        read_data_url(url, len(FILE) - 1)


@pytest.mark.parametrize("rest", ["", ",AAAA", *(f";base64,{x}" for x in ("b'AA'", "A", "é", "%"))])
def test_bad_data_urls(rest):
    with pytest.raises(RequestError, match="data URL"):
        read_data_url(f"data:image/png{rest}", 100)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "media"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "a b#.png").write_bytes(b"inside")
    (folder / "alias").symlink_to("inner/a b#.png")
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private" / "key").write_bytes(b"secret")
    (folder / "escape").symlink_to(tmp_path / "media-private")
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    return folder


def test_files_under_the_allowed_folder(folder):
    (folder.parent / "link").symlink_to(folder)
    files = LocalFiles(str(folder.parent / "link"), max_bytes=6)
    urls = [
        (folder / "inner" / "a b#.png").as_uri(),
        f"file://localhost{folder}/alias",
        f"file:{folder}/inner/../alias",
    ]
    assert {files.read(file_url_to_path(url)) for url in urls} == {b"inside"}
    with pytest.raises(RequestError, match="max_image_bytes"):
        LocalFiles(str(folder), max_bytes=5).read(folder / "alias")
    with pytest.raises(RequestError, match="which is not set"):
        LocalFiles(None, max_bytes=6).read(folder / "alias")
    with pytest.raises(RequestError, match="must have the form"):
        file_url_to_path(f"file://elsewhere{folder}/alias")
    with pytest.raises(SettingsError, match="must be a folder"):
        LocalFiles(str(folder / "alias"), max_bytes=6)


@pytest.mark.parametrize(
    "path",
    [
        *("../media-private/key", "%2e%2e/media-private/key", "../media-private/missing"),
        *("escape/key", "missing", "", "inner", "pipe", "loop", "alias%00"),
    ],
)
def test_every_other_path_gets_the_same_error(folder, path):
    with pytest.raises(
        RequestError, match=r"^there is no such file under allowed_local_media_path$"
    ):
        LocalFiles(str(folder), 100).read(file_url_to_path(f"file://{folder}/{path}"))


def test_a_link_made_after_the_check_is_not_followed(folder, monkeypatch):
    files = LocalFiles(str(folder), 100)
    monkeypatch.setattr(os.path, "realpath", str)  # as if `escape` were still a folder then
    with pytest.raises(RequestError, match="no such file"):
        files.read(folder / "escape" / "key")
