"""Map the column names of a question file to the fields of a question."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cache
from itertools import count, takewhile

from pipeline.errors import RwmnError

# The normalized column names of each field, in order of precedence.
FIELD_ALIASES = {
    "movie": "movie imdbkey vidname film video moviekey movieid videoid clipname key moviename file filename",
    "question": "question q questiontext",
    "choices": "answers choices options",
    "answer": "correctindex answeridx answerindex answer correct correctanswer correctchoice correctoption right "
    "rightanswer label solution",
    "id": "qid id questionid",
    "split": "split",
    "type": "questiontype qtype type category",
    "plot_alignment": "plotalignment",
    "video_clips": "videoclips",
}
FIELD_BY_ALIAS = {alias: field for field, aliases in FIELD_ALIASES.items() for alias in aliases.split()}
NUMBERED_CHOICE = re.compile(r"(a|c|ans|answer|choice|opt|option)(\d{1,3})")
LETTERED_CHOICE = re.compile(r"(ans|answer|choice|opt|option|)([a-z])")
MISSING_INDEX = -1  # of a column that the file lacks

type FieldOverrides = tuple[tuple[str, str], ...]  # (field, column name) pairs from --field, in a hashable form


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...]
    field_indices: dict[str, int]
    choice_indices: list[int]  # empty if one column has the list of choices
    is_one_based: bool  # whether the choice columns are numbered from 1

    @property
    def answer_is_index(self) -> bool:
        if "answer" not in self.field_indices:
            return False
        return _normalize_name(self.names[self.field_indices["answer"]]).endswith(("index", "idx"))

    @property
    def used_indices(self) -> set[int]:
        return {*self.field_indices.values(), *self.choice_indices}

    @property
    def unused_names(self) -> list[str]:
        used_indices = self.used_indices
        return [name for index, name in enumerate(self.names) if name and index not in used_indices]


def parse_fields(arguments: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    """Return the column name of each field, from the NAME=COLUMN values of --field or from a mapping."""
    if isinstance(arguments, Mapping):
        pairs = list(arguments.items())
    else:
        pairs = [argument.partition("=")[::2] for argument in arguments]
    fields = {}
    for name, column in pairs:
        alias = _normalize_name(name)
        is_valid_name = alias in FIELD_BY_ALIAS or NUMBERED_CHOICE.fullmatch(alias) or LETTERED_CHOICE.fullmatch(alias)
        if not is_valid_name or not column.strip():
            raise RwmnError(
                f"--field {name}={column}: expected NAME=COLUMN, where NAME is {', '.join(FIELD_ALIASES)} or a0, a1, …"
            )
        fields[FIELD_BY_ALIAS.get(alias, alias)] = column.strip()
    return fields


@cache
def resolve_columns(names: tuple[str, ...], overrides: FieldOverrides = ()) -> Columns:
    """Assign the columns `names` to fields. `overrides` take precedence over `FIELD_ALIASES`."""
    indices = {_normalize_name(name): index for index, name in enumerate(names)}
    explicit = {
        field: indices[_normalize_name(column)]
        for field, column in _expand_choice_list(dict(overrides), indices.keys()).items()
        if _normalize_name(column) in indices
    }
    remaining = {name: index for name, index in indices.items() if index not in explicit.values()}

    field_indices = {field: remaining[alias] for alias, field in reversed(FIELD_BY_ALIAS.items()) if alias in remaining}
    field_indices |= {field: index for field, index in explicit.items() if field in FIELD_ALIASES}
    explicit_choices = {field: index for field, index in explicit.items() if field not in FIELD_ALIASES}
    if explicit_choices:
        field_indices.pop("choices", None)
    if "choices" in field_indices:
        return Columns(names, field_indices, choice_indices=[], is_one_based=False)
    candidates = explicit_choices if len(explicit_choices) > 1 else remaining | explicit_choices
    choice_indices, is_one_based = _find_choice_columns(candidates)
    return Columns(names, field_indices, choice_indices, is_one_based)


def find_unmatched_fields(fields: Mapping[str, str], column_names: Iterable[str]) -> list[str]:
    """Return, as NAME=COLUMN, each of `fields` whose column is not in `column_names`."""
    available = set(map(_normalize_name, column_names))
    return [
        f"{field}={column}"
        for field, column in fields.items()
        if _normalize_name(column) not in available
        and not available.issuperset(map(_normalize_name, column.split(",")))
    ]


def _expand_choice_list(fields: dict[str, str], normalized_names: Set[str]) -> dict[str, str]:
    """Replace `choices=Left,Right` with `a0=Left` and `a1=Right`, unless one column has that whole name."""
    choice_list = fields.get("choices", "")
    if "," not in choice_list or _normalize_name(choice_list) in normalized_names:
        return fields
    columns = choice_list.split(",")
    first_number = 1 if _normalize_name(columns[0]).endswith("1") else 0
    expanded = {field: column for field, column in fields.items() if field != "choices"}
    return expanded | {f"a{number}": column for number, column in enumerate(columns, first_number)}


def _find_choice_columns(indices: Mapping[str, int]) -> tuple[list[int], bool]:
    """Return the column indices of the longest series that starts at 0, 1 or A, and whether it starts at 1.

    A series is a set of names with one prefix, so an isolated column such as `n` or `c3` is not a choice.
    """
    series: dict[tuple[str, bool], dict[int, int]] = defaultdict(dict)  # by (prefix, is_numbered), then by ordinal
    for name, index in indices.items():
        if name in FIELD_BY_ALIAS:
            continue
        if match := NUMBERED_CHOICE.fullmatch(name):
            series[match[1], True][int(match[2])] = index
        elif match := LETTERED_CHOICE.fullmatch(name):
            series[match[1], False][ord(match[2]) - ord("a")] = index

    candidates: list[tuple[list[int], bool]] = [([], False)]
    for (_, is_numbered), index_by_ordinal in series.items():
        first_ordinal = 1 if is_numbered and 0 not in index_by_ordinal else 0
        if first_ordinal not in index_by_ordinal:
            continue
        ordinals: Iterable[int]
        if is_numbered:  # a gap is a choice that the row omits
            ordinals = range(first_ordinal, max(index_by_ordinal) + 1)
        else:  # a gap precedes an unrelated column
            ordinals = takewhile(index_by_ordinal.__contains__, count())
        column_indices = [index_by_ordinal.get(ordinal, MISSING_INDEX) for ordinal in ordinals]
        candidates.append((column_indices, first_ordinal == 1))
    return max(candidates, key=lambda candidate: len(set(candidate[0]) - {MISSING_INDEX}))


def _normalize_name(name: str) -> str:
    """Return `name` in lower case, without whitespace or punctuation unless it has nothing else."""
    return re.sub(r"[\W_]", "", name.lower()) or name.strip()
