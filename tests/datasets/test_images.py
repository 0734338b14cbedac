import io
import os

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mmsan.datasets.images import (
    find_images,
    inspect_image,
    read_image,
    read_image_pages,
    read_image_size,
    replace_image_loader,
)
from mmsan.utils.errors import UserError

RNG = np.random.default_rng(0)
NOISE = RNG.integers(0, 256, (96, 128, 3), np.uint8)
SMOOTH = cv2.resize(RNG.integers(0, 256, (3, 4, 3), np.uint8), (128, 96))
JPEG = cv2.imencode(".jpg", NOISE)[1].tobytes()


def compute_max_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).max()


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def assert_sizes_equal(path, expected):
    assert read_image(path).shape[1::-1] == expected
    assert read_image_size(path) == inspect_image(path).size == expected


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    if suffix not in Image.registered_extensions():
        pytest.skip(f"This Pillow does not write {suffix}.")
    path, image = tmp_path / f"image{suffix}", Image.fromarray(SMOOTH[..., ::-1])
    image.save(path, exif=create_exif(orientation), **({} if suffix == ".tif" else {"quality": 98}))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(image)
    assert_sizes_equal(path, expected.size)
    assert compute_max_error(read_image(path), np.asarray(expected)[..., ::-1]) < 16
    thumbnail = np.asarray(expected.convert("L").resize((32, 32)))
    assert compute_max_error(inspect_image(path).thumbnail, thumbnail) < 16


def test_read_image_ignores_xmp_orientation(tmp_path):
    xmp = b'http://ns.adobe.com/xap/1.0/\0<rdf:Description tiff:Orientation="6"/>'
    segment = b"\xff\xe1" + (len(xmp) + 2).to_bytes(2, "big") + xmp
    (path := tmp_path / "image.jpg").write_bytes(JPEG[:20] + segment + JPEG[20:])
    assert_sizes_equal(path, (128, 96))


@pytest.mark.parametrize(
    "content",
    [
        JPEG,
        JPEG + b"appended video" * 100,
        JPEG[:-2],
        JPEG[:-2] + bytes(500) + JPEG[-2:],
        JPEG[:20] + b"junk" * 10 + JPEG[20:],
        JPEG[:11] + b"\x03" + JPEG[12:],
        JPEG[:20] + b"\xff\xe1\x00\x0cExif\0\0junk" + JPEG[20:],
    ],
    ids=["plain", "trailer", "no_end", "padding", "header_junk", "jfif_version", "bad_exif"],
)
def test_read_image_accepts_harmless_jpeg_irregularities(tmp_path, content):
    (path := tmp_path / "image.jpg").write_bytes(content)
    expected = cv2.imdecode(np.frombuffer(JPEG, np.uint8), cv2.IMREAD_COLOR)
    assert compute_max_error(read_image(path), expected) == 0
    assert_sizes_equal(path, (128, 96))


@pytest.mark.parametrize("read", [read_image, inspect_image])
@pytest.mark.parametrize(
    "content",
    [JPEG[:3000] + JPEG[9000:], JPEG[:6000], JPEG[:6000] + JPEG[3000:], JPEG[:100], b""],
    ids=["gap", "truncated", "repeated", "header_only", "empty"],
)
def test_decoder_names_corrupt_jpeg(tmp_path, read, content):
    (path := tmp_path / "broken.jpg").write_bytes(content)
    with pytest.raises(UserError, match=r"broken\.jpg cannot be read"):
        read(path)


def test_read_image_decodes_cmyk_jpeg(tmp_path):
    Image.new("CMYK", (16, 16), (0, 255, 255, 0)).save(path := tmp_path / "red.jpg")
    assert read_image(path)[8, 8].tolist() == pytest.approx([0, 0, 255], abs=2)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bit_depth", [10, 12, 14, 16])
def test_read_image_scales_sensor_bit_depth(tmp_path, suffix, bit_depth):
    pixels = SMOOTH.astype(np.uint16) << (bit_depth - 8)
    pixels[10::20, 10::20] = 65535
    cv2.imwrite(str(path := tmp_path / f"image{suffix}"), pixels)
    expected = np.where(pixels == 65535, 255, SMOOTH)
    assert compute_max_error(read_image(path), expected) <= 1


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a.png", "uint16"), ("a.pgm", "uint16"), ("a.tif", "uint16"), ("a.tif", "float32")],
)
def test_read_image_stretches_thermal_range_despite_defective_pixels(tmp_path, name, dtype):
    pixels = np.full((96, 128), 29_000, dtype)
    pixels[:, 64:], pixels[40:45, 20:25] = 29_100, 29_500
    pixels[7::10, 7::10], pixels[2::30, 2::30] = 65535, 0 if dtype == "uint16" else np.nan
    cv2.imwrite(str(tmp_path / name), pixels)
    image = read_image(tmp_path / name)
    assert [image[0, 0, 0], image[0, 100, 1], image[42, 22, 2]] == [0, 51, 255]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_image_composites_alpha_over_white(tmp_path, dtype):
    pixels = np.zeros((4, 3, 4), dtype)
    pixels[..., 3] = np.array([0, 51, 255]) * (np.iinfo(dtype).max // 255)
    cv2.imwrite(str(path := tmp_path / "image.png"), pixels)
    assert read_image(path)[0].tolist() == [[255] * 3, [204] * 3, [0] * 3]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_image_pages_yields_every_tiff_page(tmp_path, dtype):
    pages = [SMOOTH, SMOOTH[::-1, :100], SMOOTH[:80, ::-1]]
    factor = np.iinfo(dtype).max // 255
    cv2.imwritemulti(
        str(path := tmp_path / "a.tif"), [page.astype(dtype) * factor for page in pages]
    )
    for actual, expected in zip(read_image_pages(path), pages, strict=True):
        assert compute_max_error(actual, expected) == 0
    assert inspect_image(path).page_count == 3


@pytest.mark.parametrize("suffix", [".ppm", ".bmp", ".jp2", ".tga", ".pcx", ".sgi"])
def test_lossless_formats_are_found_and_decoded(tmp_path, suffix):
    Image.fromarray(NOISE[..., ::-1]).save(tmp_path / f"image{suffix}")
    (path,) = find_images(tmp_path)
    assert compute_max_error(read_image(path), NOISE) == 0


def test_read_image_refuses_postscript(tmp_path):
    Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), "EPS")
    (path := tmp_path / "image.jpg").write_bytes(buffer.getvalue())
    with pytest.raises(UserError, match="not in a known format"):
        read_image(path)


def test_read_image_refuses_excessive_pixel_count(tmp_path):
    size_offset = JPEG.index(b"\xff\xc0") + 5
    content = JPEG[:size_offset] + b"\xf0\x00\xf0\x00" + JPEG[size_offset + 4 :]
    (path := tmp_path / "image.jpg").write_bytes(content)
    with pytest.raises(UserError, match="61440x61440 exceeds"):
        read_image(path)


def test_find_images_follows_symlinks_without_cycles(tmp_path):
    for name in ("input/a.png", "input/._a.png", "input/.cache/b.png", "other/c.PGM"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    os.symlink(tmp_path / "other", tmp_path / "input/link")
    os.symlink(tmp_path / "input", tmp_path / "other/cycle")
    os.symlink(tmp_path, tmp_path / "input/parent")
    expected = [tmp_path / "input/a.png", tmp_path / "input/link/c.PGM"]
    assert find_images(tmp_path / "input") == expected


def test_replace_image_loader_decodes_with_read_image(tmp_path):
    cv2.imwrite(str(path := tmp_path / "image.png"), SMOOTH.astype(np.uint16) * 16)
    load, resize = replace_image_loader([dict(type="LoadImageFromFile"), dict(type="Resize")])
    results = load({"img_path": str(path)})
    assert compute_max_error(results["img"], SMOOTH) <= 1
    assert (results["ori_shape"], resize) == ((96, 128), dict(type="Resize"))
