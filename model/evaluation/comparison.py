"""Compares runs on the same questions, with a paired test for each pair of runs."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from model.evaluation.accuracy import OTHER_TYPE, Outcome, compute_mean_percent, get_question_word
from model.evaluation.intervals import TOO_FEW_MOVIES, compute_accuracy_interval, run_paired_test
from pipeline.errors import RwmnError

type OutcomesByContent = Mapping[Hashable, Outcome]


@dataclass(frozen=True)
class ScoredRun:
    name: str
    model: str
    recipe: str
    task: str
    outcomes: Sequence[Outcome]  # one per question
    notes: list[str]


# The fields of the next three classes are the keys of --json.
@dataclass
class RunRow:
    run: str
    model: str
    recipe: str
    task: str
    questions: int
    movies: int
    accuracy: float
    interval: list[float]
    controls: dict[str, float]
    notes: list[str]


@dataclass
class PairRow:
    a: str
    b: str
    difference: float  # the accuracy of run `a` minus that of run `b`
    interval: list[float] | None
    p: float | None
    verdict: str


@dataclass
class ComparisonTable:
    runs: list[RunRow]
    pairs: list[PairRow]


def align_outcomes(runs: Sequence[ScoredRun]) -> list[ScoredRun]:
    """Return `runs` with their outcomes in the first run's order. Raise if they were scored on different questions."""
    first_run = runs[0]
    expected = _index_by_content(first_run.outcomes)
    aligned_runs = [first_run]
    for run in runs[1:]:
        actual = _index_by_content(run.outcomes)
        if actual.keys() != expected.keys():
            raise RwmnError(_describe_mismatch(first_run.name, expected, run.name, actual))
        aligned_runs.append(replace(run, outcomes=[actual[content] for content in expected]))
    return aligned_runs


def create_table(runs: Sequence[ScoredRun], table_count: int = 1) -> ComparisonTable:
    """Compare the aligned `runs`. The Bonferroni correction covers all pairs in `table_count` such tables."""
    pairs = list(combinations(runs, 2))
    test_count = table_count * len(pairs)
    return ComparisonTable(
        runs=list(map(_create_run_row, runs)),
        pairs=[_create_pair_row(run_a, run_b, test_count) for run_a, run_b in pairs],
    )


def create_tables_by_type(runs: Sequence[ScoredRun]) -> dict[str, ComparisonTable]:
    """Return one table of the aligned `runs` for each question type."""
    indices_by_type: defaultdict[str, list[int]] = defaultdict(list)
    for index, question_type in enumerate(_get_question_types(runs)):
        indices_by_type[question_type].append(index)
    tables = {}
    for question_type, indices in sorted(indices_by_type.items()):
        subsets = [replace(run, outcomes=[run.outcomes[index] for index in indices]) for run in runs]
        tables[question_type] = create_table(subsets, len(indices_by_type))
    return tables


def _get_question_types(runs: Sequence[ScoredRun]) -> list[str]:
    """Return each question's category in the first run that has categories, or else its question word."""
    for run in runs:
        if any(outcome.question.category for outcome in run.outcomes):
            return [outcome.question.category or OTHER_TYPE for outcome in run.outcomes]
    return [get_question_word(outcome.question) for outcome in runs[0].outcomes]


def _create_run_row(run: ScoredRun) -> RunRow:
    credits = [outcome.credit for outcome in run.outcomes]
    movies = [outcome.key for outcome in run.outcomes]
    control_names = run.outcomes[0].controls
    return RunRow(
        run=run.name,
        model=run.model,
        recipe=run.recipe,
        task=run.task,
        questions=len(credits),
        movies=len(set(movies)),
        accuracy=compute_mean_percent(credits),
        interval=compute_accuracy_interval(credits, movies),
        controls={
            name: compute_mean_percent(outcome.controls[name] for outcome in run.outcomes) for name in control_names
        },
        notes=run.notes,
    )


def _create_pair_row(run_a: ScoredRun, run_b: ScoredRun, test_count: int) -> PairRow:
    outcome_pairs = zip(run_a.outcomes, run_b.outcomes, strict=True)
    differences = [outcome_a.credit - outcome_b.credit for outcome_a, outcome_b in outcome_pairs]
    test = run_paired_test(differences, [outcome.key for outcome in run_a.outcomes], test_count)
    if test.p is None:
        verdict = TOO_FEW_MOVIES
    elif test.is_significant:
        better_run = run_a if test.difference > 0 else run_b
        verdict = f"{better_run.name} is better"
    else:
        verdict = "no clear difference"
    return PairRow(run_a.name, run_b.name, test.difference, test.interval, test.p, verdict)


def _index_by_content(outcomes: Sequence[Outcome]) -> OutcomesByContent:
    """Key `outcomes` by question content and occurrence number. An id may be only a row number, so it is ignored."""
    occurrence_counts: Counter[Hashable] = Counter()
    outcomes_by_content: dict[Hashable, Outcome] = {}
    for outcome in outcomes:
        question = outcome.question
        content = (outcome.key, question.text, *question.choices, question.answer, *question.words)
        occurrence_counts[content] += 1
        outcomes_by_content[content, occurrence_counts[content]] = outcome
    return outcomes_by_content


def _describe_mismatch(name_a: str, outcomes_a: OutcomesByContent, name_b: str, outcomes_b: OutcomesByContent) -> str:
    movies_a = {outcome.key for outcome in outcomes_a.values()}
    movies_b = {outcome.key for outcome in outcomes_b.values()}
    shared = outcomes_a.keys() & outcomes_b.keys()
    example_run, example = next(
        (name, outcome)
        for name, outcomes in ((name_a, outcomes_a), (name_b, outcomes_b))
        for content, outcome in outcomes.items()
        if content not in shared
    )
    message = (
        f"{name_a} and {name_b} were scored on different questions, so they cannot be compared: "
        f"{len(outcomes_a)} questions on {len(movies_a)} movies against {len(outcomes_b)} on {len(movies_b)}, with "
        f"{len(shared)} in common. Only {example_run} has question {example.question.id} on {example.key}"
    )
    if movies_a == movies_b:
        return f"{message} with that text, those choices and that label. Train both on the same question file."
    return f"{message}. Train both on one cache, both with --folds or both without, on tasks with the same movies."
