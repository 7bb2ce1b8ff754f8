"""Scores a run on a held-out split, excluding movies that it was trained on and their duplicates."""

from collections import Counter, defaultdict
from itertools import chain, groupby
from statistics import fmean, stdev

from model.data.context import TensorCache
from model.evaluation.accuracy import Outcome, average_over_seeds, compute_accuracy_by_type, compute_mean_percent
from model.evaluation.controls import Scorer
from model.evaluation.intervals import compute_accuracy_interval
from model.evaluation.result import OUT_OF_FOLD, Result, Seeds
from model.evaluation.verdict import compare_with_controls
from model.training.runs import Run
from pipeline.errors import RwmnError

# Keys of `Result.dropped`.
UNLABELLED_REASON = "they have no label"
TRAINING_MOVIE_REASON = "the run learned from their movie"
DUPLICATE_MOVIE_REASON = "the run learned from a copy of their movie"


class HeldOutSplit:
    """A split's labelled questions. Each is scored by the folds that used neither its movie nor a duplicate.

    `split` defaults to all out-of-fold movies for a run with --folds, and otherwise to the corpus's reported split.
    """

    def __init__(self, run: Run, split: str | None = None) -> None:
        corpus = run.corpus
        self.run = run
        self.split = split or (OUT_OF_FOLD if run.record.training["folds"] else corpus.reported_split)
        self.corpus_splits = ("train", "val") if self.split == OUT_OF_FOLD else (self.split,)
        self.questions = corpus.get_labelled_questions(*self.corpus_splits)
        if not self.questions:
            raise RwmnError(
                f"{corpus.cache.path} has no labelled {self.split} questions for --task {corpus.task}. Use `predict`."
            )

        self.keys_by_folds = run.group_by_held_out_folds(self.questions)
        excluded_keys = self.keys_by_folds.pop((), [])  # no fold holds these out
        self.excluded_question_counts = {key: len(self.questions.pop(key)) for key in excluded_keys}
        if not self.questions:
            alternative = "" if self.split == OUT_OF_FOLD else ", or train with --folds"
            raise RwmnError(
                f"The run was trained on every {self.split} movie or on a duplicate of it, so it cannot be scored on "
                f"them. Remove any duplicates from the data set{alternative}."
            )

    def score(self, tensor_cache: TensorCache) -> tuple[Result, list[Outcome]]:
        """Return the result, and one outcome for each question and seed."""
        run = self.run
        outcomes_by_seed = self._compute_outcomes(tensor_cache)
        all_outcomes = list(chain.from_iterable(outcomes_by_seed.values()))
        outcomes = average_over_seeds(all_outcomes)  # one per question
        credits = [outcome.credit for outcome in outcomes]
        accuracy = compute_mean_percent(credits)
        beats_controls, verdict_text = compare_with_controls(outcomes, self._list_remedies())
        categories = compute_accuracy_by_type(outcomes, lambda question: question.category)
        result = Result(
            model=run.record.model,
            recipe=run.record.training["recipe"],
            task=run.record.task,
            split=self.split,
            questions=len(outcomes),
            movies=len(self.questions),
            accuracy=accuracy,
            interval=compute_accuracy_interval(credits, [outcome.key for outcome in outcomes]),
            seeds=_summarize_seeds(outcomes_by_seed, accuracy),
            beats_controls=beats_controls,
            verdict=verdict_text,
            controls=_compute_control_accuracies(outcomes),
            learned=self._average_model_summaries(),
            dropped=self._count_dropped_questions(),
            by_category={name: category_accuracy for name, _, category_accuracy in categories if name},
            best_epochs=run.find_best_epochs(),
            notes=run.get_notes() + self._compare_with_stored_metrics(accuracy),
            **(run.record.provenance | run.corpus.get_provenance()),
        )
        return result, all_outcomes

    def _compute_outcomes(self, tensor_cache: TensorCache) -> dict[int, list[Outcome]]:
        """Return the outcomes by seed. A seed's ensemble for a movie has the members of all folds that hold it out."""
        run = self.run
        scorer = Scorer(run.corpus, tensor_cache, self.questions)
        outcomes_by_seed: dict[int, list[Outcome]] = defaultdict(list)
        for held_out_folds, keys in self.keys_by_folds.items():
            for seed_offset, seed_folds in groupby(held_out_folds, lambda index: run.record.folds[index].seed_offset):
                seed = run.record.training["seed"] + seed_offset
                fold_indices = list(seed_folds)
                members = run.get_members(fold_indices)
                controls = run.get_question_only_models(fold_indices)
                outcomes_by_seed[seed].extend(scorer.score_questions(keys, members, controls, seed))
        return outcomes_by_seed

    def _average_model_summaries(self) -> dict[str, float]:
        summaries = [model.get_learned_scalars() for model in self.run.get_members()]
        return {name: round(fmean(summary[name] for summary in summaries), 3) for name in summaries[0]}

    def _compare_with_stored_metrics(self, accuracy: float) -> list[str]:
        """Return a note if the cache or `accuracy` differs from what the run stored."""
        record = self.run.record
        stored = record.metrics
        if not stored:
            return []
        if self.run.corpus.cache.fingerprint != record.cache_fingerprint:
            return [
                f"scored again on a cache that has changed since training, which reported {stored['accuracy']:.1f}% "
                f"on {stored['questions']} questions ({stored['split']})"
            ]
        if stored["split"] == self.split and stored["accuracy"] != accuracy:
            return [
                f"training reported {stored['accuracy']:.1f}% on the same cache: "
                "the model's code, a pretrained model, a library or the device has changed"
            ]
        return []

    def _list_remedies(self) -> list[str]:
        """Return the options to suggest if the model does not beat its controls."""
        corpus = self.run.corpus
        record = self.run.record
        if corpus.has_open_answers:
            return ["more --restarts"]
        remedies = []
        if record.model not in ("matcher", "reader"):
            remedies.append("--model matcher")
        if record.model == "matcher" and not corpus.uses_video:
            remedies.append("--model reader")
        if corpus.uses_video and not corpus.cache.settings.pictures:
            remedies.append("`features --pictures`")
        if not record.training["folds"]:
            remedies.append("--folds 5 to score more movies")
        return remedies

    def _count_dropped_questions(self) -> dict[str, int]:
        """Return the number of questions that were neither trained on nor scored, by reason."""
        corpus = self.run.corpus
        used_splits = ("train", *self.corpus_splits)
        counts = Counter(reason for split, reason in corpus.dropped_question_counts.elements() if split in used_splits)
        for key, questions in corpus.questions.items():
            if corpus.get_split(key) in used_splits:
                counts[UNLABELLED_REASON] += sum(not question.is_labelled for question in questions)
        fold_bitmasks = self.run.compute_fold_bitmasks()
        all_folds_bitmask = 2 ** len(self.run.record.folds) - 1
        for key, question_count in self.excluded_question_counts.items():
            is_in_every_fold = fold_bitmasks.get(key) == all_folds_bitmask
            counts[TRAINING_MOVIE_REASON if is_in_every_fold else DUPLICATE_MOVIE_REASON] += question_count
        return {reason: count for reason, count in counts.items() if count}


def _compute_control_accuracies(outcomes: list[Outcome]) -> dict[str, float]:
    return {name: compute_mean_percent(outcome.controls[name] for outcome in outcomes) for name in outcomes[0].controls}


def _summarize_seeds(outcomes_by_seed: dict[int, list[Outcome]], mean_accuracy: float) -> Seeds | None:
    if len(outcomes_by_seed) < 2:
        return None
    accuracies = [
        compute_mean_percent(outcome.credit for outcome in outcomes) for outcomes in outcomes_by_seed.values()
    ]
    return Seeds(list(outcomes_by_seed), accuracies, mean_accuracy, round(stdev(accuracies), 2))
