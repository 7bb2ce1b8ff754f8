"""Deduplicate captions that repeat text as they scroll (roll-up), grow word by word or highlight words."""

from itertools import pairwise
from typing import NamedTuple

MAX_FLASH_SECONDS = 0.05  # YouTube displays each completed row alone for 10 ms before it scrolls
MAX_GAP_SECONDS = 0.25  # between contiguous captions
MAX_SCROLLED_ROWS = 4
MIN_REPEAT_COUNT = 2


class Caption(NamedTuple):
    start: float
    end: float
    rows: list[str]  # without markup
    raw_text: str

    @property
    def text(self) -> str:
        return " ".join(self.rows)

    @property
    def is_flash(self) -> bool:
        return self.end - self.start <= MAX_FLASH_SECONDS


def deduplicate_captions(captions: list[Caption]) -> list[Caption]:
    """Remove repeated text if the whole file follows such a pattern. An isolated repetition is dialogue, and stays."""
    pairs = [(previous, current) for previous, current in pairwise(captions) if _is_contiguous(previous, current)]
    if _is_roll_up(captions, pairs):
        return _remove_scrolled_rows(captions)
    redraw_count = sum(_is_redraw(previous, current) for previous, current in pairs)
    if redraw_count >= MIN_REPEAT_COUNT and 2 * redraw_count >= len(captions):
        return _merge_redraws(captions)
    return captions


def _is_roll_up(captions: list[Caption], contiguous_pairs: list[tuple[Caption, Caption]]) -> bool:
    """Return True if the repetitions amount to at least a third of the captions that are not flashes."""
    scroll_count = 0
    flash_count = 0
    for previous, current in contiguous_pairs:
        scroll_count += len(current.rows) > 1 and _count_scrolled_rows(previous, current) > 0
        flash_count += current.is_flash and previous.rows[-1:] == current.rows
    if scroll_count < MIN_REPEAT_COUNT and not flash_count:
        return False
    return 3 * (scroll_count + flash_count) >= sum(not caption.is_flash for caption in captions)


def _remove_scrolled_rows(captions: list[Caption]) -> list[Caption]:
    deduplicated = captions[:1]
    for previous, current in pairwise(captions):
        if new_rows := current.rows[_count_scrolled_rows(previous, current) :]:
            deduplicated.append(current._replace(rows=new_rows))
        else:
            deduplicated[-1] = deduplicated[-1]._replace(end=current.end)
    return deduplicated


def _merge_redraws(captions: list[Caption]) -> list[Caption]:
    merged = captions[:1]
    for previous, current in pairwise(captions):
        if _is_contiguous(previous, current) and _is_redraw(previous, current):
            merged[-1] = current._replace(start=merged[-1].start)
        else:
            merged.append(current)
    return merged


def _count_scrolled_rows(previous: Caption, current: Caption) -> int:
    """Return how many leading rows of `current` are the trailing rows of `previous`."""
    # A caption adds at least one row, unless it is a flash or has fewer rows than its predecessor.
    min_new_rows = 0 if current.is_flash or len(current.rows) < len(previous.rows) else 1
    max_count = min(len(previous.rows), len(current.rows) - min_new_rows, MAX_SCROLLED_ROWS)
    return next((count for count in range(max_count, 0, -1) if previous.rows[-count:] == current.rows[:count]), 0)


def _is_contiguous(previous: Caption, current: Caption) -> bool:
    return abs(current.start - previous.end) <= MAX_GAP_SECONDS


def _is_redraw(previous: Caption, current: Caption) -> bool:
    """Return True if `current` is `previous` with different markup or with words appended."""
    return current.raw_text != previous.raw_text and f"{current.text} ".startswith(f"{previous.text} ")
