"""Several images in one grid."""

from collections.abc import Sequence

from PIL import Image, ImageOps

_GAP = 4


def create_contact_sheet(
    images: Sequence[Image.Image], column_count: int = 4, cell_size: tuple[int, int] = (480, 360)
) -> Image.Image:
    """Arrange ``images`` in rows, each scaled to fit a cell of ``cell_size`` (width, height)."""
    column_count = min(column_count, len(images))
    row_count = -(-len(images) // column_count)
    width, height = (side + _GAP for side in cell_size)
    sheet = Image.new("RGB", (column_count * width - _GAP, row_count * height - _GAP))
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        sheet.paste(ImageOps.pad(image, cell_size), (column * width, row * height))
    return sheet
