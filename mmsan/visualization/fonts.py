"""Drawing text in any script, in images and in matplotlib figures.

A character is drawn with matplotlib's DejaVu Sans, or else with an installed font that has it.
One that no font has is spelled as its escape sequence, so that two names never look the same.
"""

import functools
import importlib.util
import itertools
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont


class _Font(NamedTuple):
    family: str
    path: str


def escape_missing_glyphs(text: str) -> str:
    r"""Return ``text`` with each character that no installed font has as ``\uXXXX``."""
    return "".join(char if _find_font(char) else ascii(char)[1:-1] for char in text)


def use_fonts(texts: Iterable[str]) -> AbstractContextManager[None]:
    """Return a context in which matplotlib has fonts for ``texts``, and draws ``$`` literally.

    Create and save the figure inside it, and pass each text through ``escape_missing_glyphs``.
    """
    import matplotlib

    fonts = [_get_default_font(), *map(_find_font, "".join(texts))]
    families = list(dict.fromkeys(font.family for font in fonts if font))
    return matplotlib.rc_context({"font.family": families, "text.parse_math": False})


@functools.lru_cache(maxsize=1024)
def render_text(text: str, size: int) -> Image.Image:
    """Render one line of text.

    Args:
        size: The font size in pixels.

    Returns:
        A cached, read-only coverage mask of mode ``L``, for ``image.paste(color, xy, mask)``.
    """
    ascent, descent = _load_font(_get_default_font(), size).getmetrics()
    runs = [
        (_load_font(font, size), "".join(chars))
        for font, chars in itertools.groupby(escape_missing_glyphs(text), _find_font)
    ]
    offsets = [0, *itertools.accumulate(math.ceil(font.getlength(run)) for font, run in runs)]
    mask = Image.new("L", (offsets[-1], ascent + descent))
    for (font, run), offset in zip(runs, offsets, strict=False):
        ImageDraw.Draw(mask).text((offset, ascent), run, 255, font, anchor="ls")
    return mask


@functools.cache
def _get_default_font() -> _Font:
    spec = importlib.util.find_spec("matplotlib")  # Importing it would slow down start-up.
    assert spec is not None and spec.origin is not None
    return _Font("DejaVu Sans", str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"))


@functools.cache
def _load_font(font: _Font, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font.path, size)


@functools.cache
def _find_font(char: str) -> _Font | None:
    if not char.isprintable():
        return None
    if char.isascii() or _has_glyph(_get_default_font(), char):
        return _get_default_font()
    return next((font for font in _list_installed_fonts() if _has_glyph(font, char)), None)


def _has_glyph(font: _Font, char: str) -> bool:
    from matplotlib.font_manager import get_font

    return get_font(font.path).get_char_index(ord(char)) != 0


@functools.cache
def _list_installed_fonts() -> list[_Font]:
    """Scan the system, since matplotlib's font cache misses fonts that were installed later."""
    from matplotlib import font_manager

    entries = []
    known_paths = {entry.fname for entry in font_manager.fontManager.ttflist}
    for path in font_manager.findSystemFonts():
        try:
            entry = font_manager.ttfFontProperty(font_manager.get_font(path))
        except (OSError, RuntimeError, NotImplementedError):  # Unreadable, or a bitmap font.
            continue
        if path not in known_paths:
            font_manager.fontManager.addfont(path)
        # Last Resort fonts have one placeholder glyph for a whole script.
        if "lastresort" not in entry.name.lower().replace(" ", ""):
            entries.append(entry)
    entries.sort(key=lambda entry: (entry.style != "normal", entry.weight != 400, entry.fname))
    return [_Font(entry.name, entry.fname) for entry in entries]
