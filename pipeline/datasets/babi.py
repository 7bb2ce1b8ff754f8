"""bAbI (Weston et al. 2015): a directory of qaN_…_train.txt and qaN_…_test.txt. Each task is one movie."""

import re
from collections import defaultdict
from pathlib import Path

from pipeline.datasets.listing import list_directory
from pipeline.datasets.unused import describe_unused_files
from pipeline.errors import RwmnError
from pipeline.records import BabiTask, Dataset, Question, ReadOptions, Story
from pipeline.text.files import MAX_STORY_MB, read_text

FILE_NAME = re.compile(r"(?P<task>qa(?:1?[1-9]|[12]0))_(?:.*_)?(?P<split>train|test)\.txt", re.IGNORECASE)
LINE = re.compile(
    r"""
    (?P<number>\d{1,6}) \s+ (?P<text>[^\t]+?)
    (?: \s*\t\s* (?P<answer>[^\t]+?) \s*\t\s* (?P<supporting>\d{1,6} (?:\ +\d{1,6})*) )?
    """,
    re.VERBOSE,
)


def matches_layout(root: Path) -> bool:
    return any(FILE_NAME.fullmatch(path.name) for path in (*root.glob("*"), *root.glob("*/qa1_*")))


def read_dataset(root: Path, options: ReadOptions) -> Dataset:
    task_files = _find_task_files(root)
    dataset = Dataset({})
    for key, paths_by_split in task_files.items():
        facts: list[str] = []
        for split in ("train", "test"):
            if split in paths_by_split:
                dataset.questions += _read_split(paths_by_split[split], key, split, facts)
        boundaries = list(map(float, range(len(facts) + 1)))
        dataset.movies[key] = BabiTask(key, Story(facts, boundaries[:-1], boundaries[1:]))
    listing = list_directory(root, skip_unreadable=True)
    parsed_files = [path for paths_by_split in task_files.values() for path in paths_by_split.values()]
    dataset.notes = describe_unused_files(listing, dataset, options, "not part of the bAbI layout", parsed_files)
    return dataset


def _find_task_files(root: Path) -> dict[str, dict[str, Path]]:
    """Return the files by task key and split."""
    task_files: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in sorted(root.iterdir()):
        if match := FILE_NAME.fullmatch(path.name):
            key = match["task"].lower()
            split = match["split"].lower()
            first_path = task_files[key].setdefault(split, path)
            if first_path != path:
                raise RwmnError(f"{first_path} and {path} would both be {key}'s {split} split. Remove one.")
    if not task_files:
        versions = ", ".join(sorted({path.parent.name for path in root.glob("*/qa1_*")}))
        raise RwmnError(f"{root} has several versions of bAbI. Name one of its subdirectories: {versions}.")
    return task_files


def _read_split(path: Path, key: str, split: str, facts: list[str]) -> list[Question]:
    """Return the questions in `path`, and append its facts to `facts`."""
    questions: list[Question] = []
    story_start = 0
    previous_number = 0
    fact_indices: dict[int, int] = {}  # within the current story, by the number that starts the fact's line
    for line_number, line in enumerate(read_text(path, MAX_STORY_MB).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        match = LINE.fullmatch(line.strip())
        if not match or (not match["answer"] and "?" in match["text"]):
            raise RwmnError(f"{location}: expected `N fact`, or `N question`, tab, answer, tab, facts' numbers")
        number = int(match["number"])
        if number == 1:
            story_start = len(facts)
            fact_indices = {}
        elif number != previous_number + 1:
            raise RwmnError(f"{location}: its number is {number}, but 1 or {previous_number + 1} is expected")
        previous_number = number

        if not match["answer"]:
            fact_indices[number] = len(fact_indices)
            facts.append(match["text"])
            continue
        try:
            supporting = [fact_indices[int(fact_number)] for fact_number in match["supporting"].split()]
        except KeyError as error:
            raise RwmnError(f"{location}: {error} is not the number of an earlier fact in its story") from None
        question = Question(
            id=f"{key}/{split}:{len(questions) + 1}",
            movie=key,
            text=match["text"],
            split=split,
            words=[word.strip() for word in match["answer"].lower().split(",")],
            context_start=story_start,
            context_length=len(fact_indices),
            supporting=supporting,
        )
        questions.append(question)
    if not questions:
        raise RwmnError(f"{path}: it has no questions")
    return questions
