"""Image-level labels as directory names: ``CLASS/a.jpg``, or ``SPLIT/CLASS/a.jpg``."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from mmsan.datasets.formats.base import AnnotationFile, AnnotationFormat
from mmsan.datasets.name_index import is_container_name
from mmsan.datasets.split_names import UNSPLIT, parse_split_name
from mmsan.structures.annotations import RawImage


class ClassDirectoriesFormat(AnnotationFormat):
    """Each image is its own annotation file. It may lie at any depth in its class's directory."""

    name, title = "class-directories", "class directories"
    one_file_per_image = True
    has_boxes = False
    has_exact_names = True

    @cached_property
    def _class_depth(self) -> int:
        """1 below split directories. A ``train`` directory without subdirectories is a class."""
        paths = (image.split("/") for image in self.listing.images)
        split_directories = {parts[0] for parts in paths if len(parts) > 2}
        return int(bool({"train", "test"} & set(map(parse_split_name, split_directories))))

    def recognize(self) -> list[str]:
        depth = self._class_depth
        images = [image for image in self.listing.images if image.count("/") > depth]
        # The plots of a training run, which also has its config, are not a class.
        configs = {posixpath.dirname(file) for file in self.listing.get_files(".py")}
        images = [
            image
            for image in images
            if image not in self.listing.output_images or posixpath.dirname(image) not in configs
        ]
        classes = {image.split("/")[depth] for image in images}
        are_classes = any(not is_container_name(n) and not parse_split_name(n) for n in classes)
        return images if are_classes and len(classes) > 1 else []

    def read(self, file: str) -> AnnotationFile:
        label = file.split("/")[self._class_depth]
        image = RawImage(self.root / file, file, (0, 0), [], image_labels=(label,))
        return AnnotationFile([image], {})

    def get_declared_splits(self, files: Sequence[str]) -> dict[str, list[str]]:
        if not self._class_depth:
            return {UNSPLIT: list(files)}
        by_directory = defaultdict(list)
        for file in files:
            by_directory[file.partition("/")[0]].append(file)
        return dict(by_directory)
