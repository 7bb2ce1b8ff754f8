"""Scores a model's predictions together with those of the controls, which have no access to the correct story."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from model.base import Model
from model.data.batching import Batcher, create_batcher
from model.data.context import TensorCache
from model.data.corpus import Corpus
from model.evaluation.accuracy import Outcome, compute_credit
from model.networks.baselines.rules import LongestAnswer, NearestAnswer
from pipeline.records import Question


class Scorer:
    """Scores `questions`, which are keyed by movie, with the correct story, no story and another movie's story."""

    def __init__(self, corpus: Corpus, tensor_cache: TensorCache, questions: Mapping[str, Sequence[Question]]) -> None:
        self._has_open_answers = corpus.has_open_answers
        self._batcher = create_batcher(corpus, tensor_cache, questions, {})
        self._no_story_batcher = create_batcher(corpus, tensor_cache, questions, dict.fromkeys(questions))
        wrong_stories = _assign_wrong_stories(corpus, sorted(questions))
        self._wrong_story_batcher = create_batcher(corpus, tensor_cache, questions, wrong_stories)

    def score_questions(
        self, keys: list[str], models: list[Model], question_only_models: list[Model], seed: int
    ) -> Iterator[Outcome]:
        """Yield the outcome of the ensemble `models` for each question on the movies `keys`.

        `question_only_models` were trained without a story. If there are none, that control is `NearestAnswer`.
        """
        controls: dict[str, tuple[Batcher[Any], list[Model]]] = {
            "question_only": (self._no_story_batcher, question_only_models or [NearestAnswer()]),
            "wrong_story": (self._wrong_story_batcher, models),
        }
        if not self._has_open_answers:
            controls["longest"] = (self._no_story_batcher, [LongestAnswer()])

        for group in self._batcher.create_groups(keys, models[0]):
            questions = [(key, question) for key in group for question in self._batcher.questions[key]]
            predictions = self._batcher.predict(models, group)
            predictions_by_control = [batcher.predict(ensemble, group) for batcher, ensemble in controls.values()]
            rows = zip(questions, predictions, *predictions_by_control, strict=True)
            for (key, question), prediction, *control_predictions in rows:
                control_credits = [compute_credit(question, control.answer) for control in control_predictions]
                yield Outcome(
                    key=key,
                    question=question,
                    answer=prediction.answer,
                    probabilities=prediction.probabilities,
                    credit=compute_credit(question, prediction.answer),
                    controls=dict(zip(controls, control_credits, strict=True)),
                    seed=seed,
                )


def _assign_wrong_stories(corpus: Corpus, keys: list[str]) -> dict[str, str | None]:
    """Map each of the sorted `keys` to another movie's key, or to None if the corpus has no other movie."""
    candidates = keys
    if len(keys) <= 1:
        candidates = [*keys, *sorted(corpus.questions.keys() - set(keys))]
    if len(candidates) <= 1:
        return dict.fromkeys(keys)
    # Adjacent keys may be consecutive episodes with related stories, so the offset is as large as possible.
    offset = len(candidates) // 2
    return {key: candidates[(index + offset) % len(candidates)] for index, key in enumerate(keys)}
