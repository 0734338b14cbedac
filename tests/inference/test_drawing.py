import io
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure

from mmsan.visualization.boxes import draw_boxes
from mmsan.visualization.fonts import escape_missing_glyphs, use_fonts

BLACK = np.zeros((120, 300, 3), np.uint8)
NAME_PAIRS = [("梨", "桃"), ("แมว", "หมา"), ("고양", "강아"), ("кот", "пёс"), ("a\nb", "a\tb")]


def draw_caption(caption, box=(10, 40, 60, 90), pixels=BLACK):
    return draw_boxes(pixels, np.array([box]), np.array([0]), [caption])


def render_title(name):
    with use_fonts([name]), warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        figure = Figure((2, 1))
        figure.suptitle(escape_missing_glyphs(name))
        figure.savefig(buffer := io.BytesIO(), format="raw")
    return buffer.getvalue()


@pytest.mark.parametrize(("first", "second"), [*NAME_PAIRS, ("$\\bad{$", "$\\bad}$")])
def test_names_in_any_script_are_distinguishable(first, second):
    assert (draw_caption(first) != draw_caption(second)).any()
    assert render_title(first) != render_title(second)


def test_escape_missing_glyphs_changes_only_undrawable_characters():
    assert escape_missing_glyphs("é кот\n\U0010fffd") == "é кот\\n\\U0010fffd"


@pytest.mark.parametrize("box", [(-9, -9, 900, 900), (300, 120, 300, 120), (5, 5, 5, 5)])
@pytest.mark.parametrize("size", [(1, 1), (120, 300)])
def test_draw_boxes_keeps_caption_inside_image(box, size):
    pixels = BLACK[: size[0], : size[1]]
    assert draw_caption("a long caption " * 9, box, pixels).any()
    assert not pixels.any()
