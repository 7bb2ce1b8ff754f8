"""DAQUAR (Malinowski and Fritz 2014): qa.894.raw.SPLIT.txt, and imageN.png or .jpg in any subdirectory."""

import re
from collections.abc import Container, Iterator
from itertools import zip_longest
from pathlib import Path

from pipeline.datasets.listing import find_images, list_directory
from pipeline.datasets.unused import describe_unused_files
from pipeline.errors import RwmnError
from pipeline.records import Dataset, Question, ReadOptions, StillImage
from pipeline.text.files import MAX_QUESTIONS_MB, read_text

IMAGE_NAME = re.compile(r"image\d+", re.IGNORECASE)


def matches_layout(root: Path) -> bool:
    return bool(_find_question_files(root))


def read_dataset(root: Path, options: ReadOptions) -> Dataset:
    listing = list_directory(root)
    images = find_images(listing, str.lower)
    paths = _find_question_files(root)
    questions = [question for split, path in paths.items() for question in _read_split(path, split, images)]
    dataset = Dataset(
        {question.movie: StillImage(question.movie, images[question.movie]) for question in questions},
        questions=questions,
    )
    dataset.notes = describe_unused_files(listing, dataset, options, "not part of the DAQUAR layout", paths.values())
    return dataset


def _find_question_files(root: Path) -> dict[str, Path]:
    paths = {split: root / f"qa.894.raw.{split}.txt" for split in ("train", "test")}
    return {split: path for split, path in paths.items() if path.exists()}


def _read_split(path: Path, split: str, image_keys: Container[str]) -> Iterator[Question]:
    """Yield the questions in `path`, whose non-blank lines alternate between a question and its answer."""
    numbered_lines = enumerate(read_text(path, MAX_QUESTIONS_MB).split("\n"), 1)
    lines = [(number, line.strip()) for number, line in numbered_lines if line.strip()]
    if not lines:
        raise RwmnError(f"{path}: it has no questions")
    pairs = zip_longest(lines[::2], lines[1::2], fillvalue=(0, ""))
    for index, ((line_number, text), (_, answer)) in enumerate(pairs):
        location = f"{path}, line {line_number}"
        match = IMAGE_NAME.search(text)
        if not match:
            raise RwmnError(f"{location}: expected a question that names its image, such as image3")
        if not answer or IMAGE_NAME.search(answer):
            raise RwmnError(f"{location}: the question has no answer on the next line")
        key = match[0].lower()
        if key not in image_keys:
            raise RwmnError(f"{location}: there is no {key}.png or {key}.jpg under {path.parent}")
        words = [word.strip() for word in answer.lower().split(",") if word.strip()]
        # The image's number is removed, because a model could memorize answers by that token.
        yield Question(f"{split}:{index}", key, IMAGE_NAME.sub("image", text), split=split, words=words)
