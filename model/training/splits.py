"""The division of movies into each fold's training set, validation set and held-out split."""

from model.data.corpus import Corpus
from model.training.record import Fold
from pipeline.errors import RwmnError
from pipeline.runtime.digests import compute_digest

MIN_DEVELOPMENT_MOVIES = 2  # one for the training set, and one for the validation set


class TooFewMoviesError(RwmnError):
    """The cache has too few movies with labelled questions for the requested split."""


def create_folds(corpus: Corpus, fold_count: int | None, first_seed: int, seed_count: int) -> list[Fold]:
    """Return the folds of each seed. Without `fold_count`, a seed has one fold, which holds out the reported split.

    Only the validation sets depend on the seed, so all seeds and models are scored on the same held-out movies.
    """
    if not corpus.cache.questions:
        raise TooFewMoviesError(
            f"{corpus.cache.path} has no questions. Add a qa.json, or run features with --questions FILE."
        )
    if fold_count:
        keys = sorted(corpus.get_labelled_questions("train", "val"), key=compute_digest)
        held_out_sets = [set(keys[index::fold_count]) for index in range(fold_count)]
    else:
        keys = list(corpus.get_labelled_questions("train"))
        held_out_sets = [set(corpus.get_labelled_questions(corpus.reported_split))]
    # A development set is the union of a fold's training and validation sets.
    development_sets = [set(keys) - held_out_keys for held_out_keys in held_out_sets]
    if not all(held_out_sets) or min(map(len, development_sets)) < MIN_DEVELOPMENT_MOVIES:
        raise TooFewMoviesError(_describe_too_few_movies(corpus, fold_count))

    folds = []
    for seed_offset in range(seed_count):
        for index, development_keys in enumerate(development_sets):
            validation_keys = set(corpus.select_validation_keys(development_keys, first_seed + seed_offset, index))
            training_keys = development_keys - validation_keys
            folds.append(Fold(sorted(training_keys), sorted(validation_keys), seed_offset=seed_offset))
    return folds


def _describe_too_few_movies(corpus: Corpus, fold_count: int | None) -> str:
    train_count = len(corpus.get_labelled_questions("train"))
    held_out_count = len(corpus.get_labelled_questions(corpus.reported_split))
    sentences = [
        f"--task {corpus.task} has labelled questions on {train_count} train movies and {held_out_count} held-out "
        f"movies in {corpus.cache.path}."
    ]
    if fold_count:
        sentences.append(f"--folds {fold_count} needs a movie in each fold and two outside it.")
    else:
        sentences.append("Training needs two in train and one in val, or three and --folds 3.")
    if drop_reasons := sorted({reason for _, reason in corpus.dropped_question_counts}):
        sentences.append(f"Questions were dropped because {'; '.join(drop_reasons)}.")
    return " ".join(sentences)
