"""The test of a model against its best control, and the sentence that reports it."""

from collections.abc import Sequence
from statistics import fmean

from model.evaluation.accuracy import Outcome
from model.evaluation.intervals import MIN_MOVIES, run_paired_test

# By the control's key in JSON and CSV.
CONTROL_LABELS = {"question_only": "question only", "wrong_story": "wrong story", "longest": "longest choice"}
# By the value of `Result.beats_controls`.
VERDICT_LABELS = {True: "yes", False: "no", None: "cannot tell"}


def compare_with_controls(outcomes: Sequence[Outcome], remedies: Sequence[str]) -> tuple[bool | None, str]:
    """Return whether the model significantly beats its best control (None with too few movies), and a sentence on it.

    If the model does not, the sentence suggests the `remedies`.
    """
    best_control = max(outcomes[0].controls, key=lambda name: fmean(outcome.controls[name] for outcome in outcomes))
    differences = [outcome.credit - outcome.controls[best_control] for outcome in outcomes]
    test = run_paired_test(differences, [outcome.key for outcome in outcomes])
    control = f"its best control, {CONTROL_LABELS[best_control]}"
    if test.p is None:
        return None, (
            f"There are too few movies to tell whether the model beats {control} ({test.difference:+.1f} points): "
            f"the test needs {MIN_MOVIES} scored movies, and --folds scores every movie of the training and "
            "validation splits."
        )
    if test.is_significant and test.difference > 0:
        return True, f"The model beats {control} ({test})."
    advice = _format_remedies(remedies, best_control)
    return False, f"The model does not beat {control} ({test}); what usually helps is {advice}."


def _format_remedies(remedies: Sequence[str], best_control: str) -> str:
    if best_control == "longest":
        remedies = ["distractors as long as the correct choices", *remedies]
    more_data = "more questions on more movies"
    return f"{', '.join(remedies)}, or {more_data}" if remedies else more_data
