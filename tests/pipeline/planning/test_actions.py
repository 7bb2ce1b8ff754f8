from dataclasses import fields

import pytest

from pipeline.planning.actions import Action, JobStatus, decide_action


@pytest.mark.parametrize(
    ("true_fields", "expected"),
    [
        ("is_forced has_error", Action.SKIP),
        ("is_selected", Action.COMPUTE),
        ("is_selected is_done", Action.REUSE),
        ("is_selected is_done has_missing_inputs", Action.REUSE),
        ("is_selected is_done is_forced", Action.COMPUTE),
        ("is_selected is_pinned is_forced", Action.REUSE),
        ("is_selected is_deferred has_error", Action.SKIP),
        ("is_selected has_error has_missing_inputs", Action.FAIL),
        ("is_selected has_missing_inputs", Action.BLOCK),
    ],
)
def test_the_action_for_a_job(true_fields, expected):
    status = JobStatus(**{field.name: field.name in true_fields.split() for field in fields(JobStatus)})
    assert decide_action(status) is expected
