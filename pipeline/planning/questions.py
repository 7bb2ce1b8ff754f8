"""Collects the questions of all origins, and assigns each movie to a split."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.cache.manifest import Origin
from pipeline.cache.reader import Cache
from pipeline.datasets.questions import SPLIT_BY_NAME, QuestionSet, read_questions
from pipeline.errors import RwmnError
from pipeline.planning.options import Options
from pipeline.records import SPLITS, BabiTask, Dataset, Movie, Question, StillImage
from pipeline.runtime.messages import abbreviate_list

VAL_PERCENT = 20
MAX_LISTED_NAMES = 20

type Movies = Mapping[str, Movie | BabiTask | StillImage]


def collect_questions(
    cache_directory: Path,
    origins: Sequence[Origin],
    datasets: Mapping[int, Dataset],
    present_keys: Set[str],
    removed_keys: Iterable[str],
    options: Options,
) -> tuple[list[Origin], QuestionSet]:
    """Return `origins` with their new question counts, and the questions on the movies `present_keys`.

    An origin whose directory or question file is unavailable keeps the questions that the cache has stored.
    """
    if options.question_files and any(dataset.questions for dataset in datasets.values()):
        raise RwmnError(
            f"--questions {options.question_files[0]} is for movies. This data set has its own question format."
        )
    absent_keys = {key for dataset in datasets.values() for key in dataset.absent_keys}.union(removed_keys)

    @cache
    def load_stored_questions() -> list[Question]:
        return Cache(cache_directory).questions

    updated_origins: list[Origin] = []
    questions: dict[str, Question] = {}
    notes: list[str] = []
    errors: list[str] = []
    omitted_keys: list[str] = []
    stored_end = 0
    for index, origin in enumerate(origins):
        stored_start = stored_end
        stored_end += origin["question_count"]
        dataset = datasets.get(index)
        paths = [Path(origin["path"], file) for file in origin["question_files"]]
        missing_paths = [path for path in paths if not path.exists()] if dataset else []
        if dataset is None or missing_paths:
            notes += [f"{path} is not there. The cache keeps its questions." for path in missing_paths]
            candidates = load_stored_questions()[stored_start:stored_end] if origin["question_count"] else []
        else:
            files = _infer_file_splits(paths) or dataset.question_files
            parsed = read_questions(files, present_keys, absent_keys, dataset.video_needs_clips, origin["fields"])
            candidates = parsed.questions or dataset.questions
            notes += parsed.notes
            errors += parsed.errors

        omitted_keys += [question.movie for question in candidates if question.movie not in present_keys]
        usable = [question for question in candidates if question.movie in present_keys]
        updated_origins.append(origin | {"question_count": len(usable)})
        for question in usable:
            if question.id in questions:  # another origin has this ID
                question = replace(question, id=f"{index}/{question.id}")
            questions[question.id] = question

    if omitted_keys:
        names = abbreviate_list(omitted_keys, MAX_LISTED_NAMES)
        notes.append(f"{len(omitted_keys)} questions are left out, as their movies have no files: {names}")
    return updated_origins, QuestionSet(list(questions.values()), notes, errors)


def _infer_file_splits(paths: Sequence[Path]) -> dict[Path, str | None]:
    """Map each file to a split. If there are several files, one such as `qa_val.csv` names its split."""
    splits: dict[Path, str | None] = dict.fromkeys(paths)
    if len(paths) > 1:
        for path in paths:
            words = re.findall("[a-z]+", path.stem.lower())
            named_splits = {SPLIT_BY_NAME[word] for word in words if word in SPLIT_BY_NAME}
            splits[path] = named_splits.pop() if len(named_splits) == 1 else None
    return splits


def assign_splits(movies: Movies, questions: Iterable[Question]) -> dict[str, str]:
    """Return each movie's split: the data set's, else its questions', else one drawn from its key."""
    splits = {key: get_default_split(key) for key in movies}
    # The most held-out split wins, so that no model is scored on a movie that it was trained on.
    ranked_keys = sorted((SPLITS.index(question.split), question.movie) for question in questions if question.split)
    splits |= {key: SPLITS[rank] for rank, key in ranked_keys}
    for key, movie in movies.items():
        if isinstance(movie, BabiTask):
            splits[key] = "train"
        elif isinstance(movie, Movie) and movie.split:
            splits[key] = movie.split
    return splits


def get_default_split(key: str) -> str:
    """Return a split that depends only on `key`, so that neither a seed nor a new movie changes it."""
    key_hash = int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:8])
    return "val" if key_hash % 100 < VAL_PERCENT else "train"


def fill_splits(questions: Iterable[Question], splits: Mapping[str, str]) -> list[Question]:
    """Give each question that has no split that of its movie."""
    return [question if question.split else replace(question, split=splits[question.movie]) for question in questions]


def describe_missing_clips(movies: Movies, questions: Iterable[Question]) -> list[str]:
    """Return a note if the data set has clips, but lacks any that its questions refer to."""
    file_names = {file.path.name for movie in movies.values() if isinstance(movie, Movie) for file in movie.media_files}
    referenced = {clip for question in questions if question.movie in movies for clip in question.video_clips}
    missing = sorted(referenced - file_names)
    if not file_names or not missing:
        return []
    return [f"{len(missing)} clips that questions name are not on disk: {abbreviate_list(missing, MAX_LISTED_NAMES)}"]
