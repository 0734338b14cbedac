"""STL-10's official binary files."""

from pathlib import Path

import numpy as np
from PIL import Image

from mmsan.datasets.formats.base import AnnotationFile, AnnotationFormat
from mmsan.datasets.images import THUMBNAIL_SIDE, ImageInfo
from mmsan.structures.annotations import RawImage
from mmsan.utils.errors import UserError

ARCHIVE = "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz"
_CLASSES = "airplane bird car cat deer dog horse monkey ship truck".split()  # noqa: SIM905
_SHAPE = (3, 96, 96)  # Red, green and blue planes, each in column-major order.
_IMAGE_BYTES = int(np.prod(_SHAPE))
_FILE_NAMES = ("train_X.bin", "test_X.bin")


class Stl10Format(AnnotationFormat):
    """One file of images for each split. An image's path is ``FILE/INDEX``."""

    name, title = "stl10", "STL-10 binary files"
    has_boxes = False
    has_exact_names = True

    def recognize(self) -> list[str]:
        return [file for file in self.listing.get_files(".bin") if Path(file).name in _FILE_NAMES]

    def read(self, file: str) -> AnnotationFile:
        path = self.root / file
        label_path = path.with_name(path.name.replace("_X", "_y"))
        labels = label_path.read_bytes()
        if not set(labels) <= set(range(1, len(_CLASSES) + 1)):
            raise UserError(f"{label_path} has a label outside 1 to 10, so it is not STL-10's.")
        if path.stat().st_size != len(labels) * _IMAGE_BYTES:
            raise UserError(
                f"{label_path} has {len(labels)} labels, but {path} has "
                f"{path.stat().st_size / _IMAGE_BYTES:g} images. One of them is truncated: unpack "
                f"{ARCHIVE} again."
            )
        images = [
            RawImage(path, f"{file}/{index:05}", (0, 0), [], image_labels=(_CLASSES[label - 1],))
            for index, label in enumerate(labels)
        ]
        return AnnotationFile(images, {})

    def inspect_image(self, path: Path) -> ImageInfo:
        image = Image.fromarray(read_stl10_image(path)[..., ::-1]).convert("L")
        thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
        return ImageInfo(image.size, np.asarray(thumbnail), page_count=1)


def is_stl10_image(path: Path) -> bool:
    """Return whether ``path`` is ``FILE/INDEX`` for one of STL-10's files."""
    return path.parent.name in _FILE_NAMES and path.name.isdigit()


def read_stl10_image(path: Path) -> np.ndarray:
    """Return the image at ``FILE/INDEX`` as (96, 96, 3) BGR uint8."""
    offset = int(path.name) * _IMAGE_BYTES
    planes = np.fromfile(path.parent, np.uint8, _IMAGE_BYTES, offset=offset).reshape(_SHAPE)
    return np.ascontiguousarray(planes[::-1].T)
