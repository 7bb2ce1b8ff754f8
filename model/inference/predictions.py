"""Predicts the answers of a whole split, and writes them to a file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from model.data.batching import create_batcher
from model.reporting.prediction_files import PredictionRow, format_predictions, is_predictions_file
from model.training.custom_model import wrap_errors
from model.training.runs import Run
from pipeline.errors import RwmnError
from pipeline.records import Question
from pipeline.runtime.atomic import check_replaceable, open_atomic

log = logging.getLogger(__name__)


def write_predictions(run: Run, split: str, output_path: Path, force: bool) -> dict[str, Any]:
    """Write the run's predictions for `split` in the cache's question order, and return the answers by question id."""
    corpus = run.corpus
    questions = {key: corpus.questions[key] for key in corpus.questions if corpus.get_split(key) == split}
    if not questions:
        raise RwmnError(
            f"{corpus.cache.path} has no {split} questions for --task {corpus.task}. Choose another --split."
        )
    question_ids = list(dict.fromkeys(question.id for question in corpus.cache.questions))
    check_replaceable(
        output_path, lambda content: is_predictions_file(content, question_ids, corpus.has_open_answers), force
    )
    for (dropped_split, reason), count in corpus.dropped_question_counts.items():
        if dropped_split == split:
            log.warning("Dropped %d %s questions: %s", count, split, reason)

    with wrap_errors(run.custom_model.file if run.custom_model else None):
        rows_by_id = {row.id: row for row in _predict_rows(run, questions)}
    rows = [rows_by_id[question_id] for question_id in question_ids if question_id in rows_by_id]
    with open_atomic(output_path) as file:
        file.write(format_predictions(rows, output_path.suffix))
    return {row.id: row.answer for row in rows}


def _predict_rows(run: Run, questions: Mapping[str, Sequence[Question]]) -> Iterator[PredictionRow]:
    corpus = run.corpus
    batcher = create_batcher(corpus, corpus.context.create_device_cache(), questions)
    for fold_indices, keys in run.group_by_held_out_folds(questions).items():
        models = run.get_members(fold_indices)
        for group in batcher.create_groups(keys, models[0]):
            predictions = batcher.predict(models, group)
            for question, prediction in zip(batcher.get_questions(group), predictions, strict=True):
                answer = corpus.format_answer(prediction.answer)
                yield PredictionRow(question.id, question.movie, answer, prediction.probabilities)
