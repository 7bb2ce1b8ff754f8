"""Formatting that messages to the user share."""

from collections.abc import Iterable


def abbreviate_list(names: Iterable[str], max_count: int) -> str:
    """Return the first `max_count` distinct names, separated by commas, and how many more there are."""
    distinct_names = list(dict.fromkeys(names))
    text = ", ".join(distinct_names[:max_count])
    omitted_count = len(distinct_names) - max_count
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
