"""What the formats with one text file for each image, and one object on each line, share."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from mmsan.datasets.discovery import DirectoryListing
from mmsan.datasets.formats.parsing import read_sample, read_text, wrap_parse_errors
from mmsan.structures.annotations import RawObject

MAX_LABEL_BYTES = 32 * 2**20
_SAMPLE_FILE_COUNT = 20


def find_text_labels(listing: DirectoryListing, line_pattern: re.Pattern[str]) -> list[str]:
    """Return the label files in the directories where a file starts with ``line_pattern``.

    Those are the text files that have an image's stem, or that start with the pattern too.
    """

    def matches_pattern(file: str) -> bool:
        return bool(line_pattern.match(read_sample(listing.root / file).lstrip()))

    def is_empty(file: str) -> bool:
        return not read_sample(listing.root / file).strip()

    files_by_directory = defaultdict(list)
    for file in listing.get_files(".txt"):
        files_by_directory[posixpath.dirname(file)].append(file)
    labels, has_objects = [], False
    for files in files_by_directory.values():
        samples = list(itertools.islice(itertools.filterfalse(is_empty, files), _SAMPLE_FILE_COUNT))
        is_label_directory = any(map(matches_pattern, samples))
        has_objects |= is_label_directory
        if is_label_directory or not any(map(listing.has_image_for, samples)):
            labels += [
                file
                for file in files
                if listing.has_image_for(file) or (is_label_directory and matches_pattern(file))
            ]
    return labels if has_objects else []


def parse_text_labels(
    path: Path, title: str, parse_fields: Callable[[list[str]], RawObject]
) -> list[RawObject]:
    """Call ``parse_fields`` on each non-empty line. An error names the line."""
    objects = []
    for number, line in enumerate(read_text(path, MAX_LABEL_BYTES).splitlines(), 1):
        if fields := line.split():
            with wrap_parse_errors(f"{path}, line {number},", title):
                objects.append(parse_fields(fields))
    return objects
