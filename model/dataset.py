"""The feature cache as a torch Dataset, for a custom training loop."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from model.data.tasks import load_corpus
from pipeline.cache.reader import Cache
from pipeline.errors import RwmnError

NO_LABEL = -1


def collate(items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return `items` as a batch, with tensors zero-padded and strings in lists.

    `story_mask` and `choice_mask` are added. They are False for padding and for empty choices.
    """
    batch: dict[str, Any] = {name: [item[name] for item in items] for name in items[0]}
    batch["story_mask"] = [torch.ones(len(story), dtype=torch.bool) for story in batch["story"]]
    batch["choice_mask"] = [torch.tensor([bool(text) for text in texts]) for texts in batch["choice_texts"]]
    for name, values in batch.items():
        if torch.is_tensor(values[0]):
            batch[name] = pad_sequence(values, batch_first=True)
    batch["answer"] = torch.tensor([item["answer"] for item in items])
    return batch


class QuestionDataset(Dataset[dict[str, Any]]):
    """One split's multiple-choice questions. It keeps no file open, so DataLoader workers can share it."""

    collate = staticmethod(collate)

    def __init__(self, cache: str | Path = "features", task: str | None = None, split: str = "train") -> None:
        self.corpus = load_corpus(Cache(cache), task)
        if self.corpus.has_open_answers:
            raise RwmnError(f"{cache} has no multiple-choice questions. Read it with pipeline.cache.reader.Cache.")
        all_questions = chain.from_iterable(self.corpus.questions.values())
        self.items = [question for question in all_questions if question.split == split]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        question = self.items[index]
        question_vectors, choice_vectors = self.corpus.encode_questions([question])
        story = self.corpus.story(question.movie)
        return {
            "id": question.id,
            "movie": question.movie,
            "story": self.corpus.rows(question.movie),  # (lines, story width)
            "question": question_vectors[0],  # (d,)
            "choices": choice_vectors[0],  # (choices, d)
            "answer": NO_LABEL if question.answer is None else question.answer,
            "lines": list(story.lines),
            "start": torch.tensor(story.start),
            "end": torch.tensor(story.end),
            "question_text": question.text,
            "choice_texts": list(question.choices),
        }
