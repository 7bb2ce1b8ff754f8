"""VQA (Antol et al. 2015): *questions.json and *annotations.json, and COCO's images in any subdirectory."""

import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.datasets.listing import find_images, is_hidden, list_directory
from pipeline.datasets.unused import describe_unused_files
from pipeline.errors import RwmnError
from pipeline.records import SPLITS, Dataset, Question, ReadOptions, StillImage
from pipeline.text.files import parse_json, read_text

MAX_JSON_MB = 512  # the largest official file has 356 MB

type Labels = dict[str, Any]  # keyword arguments of Question


def matches_layout(root: Path) -> bool:
    return bool(_find_files(root, "*questions.json") and _find_files(root, "*annotations.json"))


def read_dataset(root: Path, options: ReadOptions) -> Dataset:
    listing = list_directory(root)
    images = find_images(listing, _parse_image_id)
    annotation_files = _find_files(root, "*annotations.json")
    question_files = _find_files(root, "*questions.json")
    labels_by_id: dict[str, Labels] = {}
    for path in annotation_files:
        labels_by_id |= _read_labels(path)

    dataset = Dataset({})
    questions_by_id: dict[str, Question] = {}  # test-dev repeats questions of test
    for path in question_files:
        for question in _read_questions(path, labels_by_id, images):
            questions_by_id[question.id] = question
            dataset.movies.setdefault(question.movie, StillImage(question.movie, images[question.movie]))
    dataset.questions = list(questions_by_id.values())
    parsed_files = annotation_files + question_files
    dataset.notes = describe_unused_files(listing, dataset, options, "not part of the VQA layout", parsed_files)
    return dataset


def _read_labels(path: Path) -> dict[str, Labels]:
    labels_by_id = {}
    for number, entry in enumerate(_parse_entries(read_text(path, MAX_JSON_MB), path, "annotations"), 1):
        try:
            labels_by_id[str(entry["question_id"])] = {
                "words": [str(entry["multiple_choice_answer"]).lower()],
                "votes": [str(vote["answer"]).lower() for vote in entry["answers"]],
                "category": str(entry.get("answer_type", "")),
            }
        except (KeyError, TypeError) as error:
            raise RwmnError(f"{path}, entry {number}: needs question_id, multiple_choice_answer, answers") from error
    return labels_by_id


def _read_questions(path: Path, labels_by_id: Mapping[str, Labels], image_ids: Container[str]) -> Iterator[Question]:
    split = next((split for split in SPLITS if split in path.name.lower()), None)
    document = read_text(path, MAX_JSON_MB)
    for number, entry in enumerate(_parse_entries(document, path, "questions"), 1):
        try:
            question_id = str(entry["question_id"])
            image_id = str(entry["image_id"])
            text = entry["question"].strip()
        except (KeyError, TypeError, AttributeError) as error:
            raise RwmnError(f"{path}, entry {number}: needs question_id, image_id and question") from error
        if image_id not in image_ids:
            location = f"{path}, line {_find_line_number(document, question_id)}, entry {number}"
            raise RwmnError(f"{location}: there is no image {image_id} under {path.parent}")
        yield Question(question_id, image_id, text, split=split, **labels_by_id.get(question_id, {}))


def _find_line_number(document: str, question_id: str) -> int:
    match = re.search(rf'"question_id"\s*:\s*"?{re.escape(question_id)}\b', document)
    return 1 + document.count("\n", 0, match.start() if match else 0)


def _find_files(root: Path, pattern: str) -> list[Path]:
    return sorted(path for path in root.glob(pattern) if not is_hidden(path.name))


def _parse_image_id(stem: str) -> str:
    """Return "42" for COCO_val2014_000000000042."""
    return stem.rpartition("_")[2].lstrip("0") or "0"


def _parse_entries(document: str, path: Path, list_name: str) -> list[Any]:
    content = parse_json(document, path)
    entries = content.get(list_name) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not entries:
        raise RwmnError(f"{path}: expected an object with a list of {list_name}")
    return entries
