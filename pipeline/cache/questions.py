"""The cache's questions file: one JSON object a line, without the fields that have their default value."""

import json
from collections.abc import Iterable

from pipeline.records import Question

# The file's digest is part of the cache's fingerprint, so its keys never change.
STORED_NAMES = {"context_start": "first", "context_length": "sees"}
FIELD_NAMES = {stored_name: name for name, stored_name in STORED_NAMES.items()}
DEFAULT_VALUES = vars(Question("", ""))


def serialize_questions(questions: Iterable[Question]) -> str:
    lines = []
    for question in questions:
        fields = vars(question).items()
        stored = {STORED_NAMES.get(name, name): value for name, value in fields if value != DEFAULT_VALUES[name]}
        lines.append(f"{json.dumps(stored)}\n")
    return "".join(lines)


def parse_questions(text: str) -> list[Question]:
    rows = map(json.loads, text.splitlines())
    return [Question(**{FIELD_NAMES.get(name, name): value for name, value in row.items()}) for row in rows]
