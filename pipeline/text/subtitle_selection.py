"""Select a movie's subtitle file or track: by language, then by kind, then by the duration that its cues cover."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pipeline.errors import RwmnError, describe_error
from pipeline.media.timeline import build_story
from pipeline.records import ParsedStory, Story
from pipeline.text.files import guess_language

EXCLUDED_KINDS = {"commentary": "it is a commentary", "descriptions": "it is an audio description"}
MIN_COVERAGE_RATIO = 4 / 3  # that a candidate needs to replace one that precedes it
SDH_COVERAGE_DIVISOR = 2  # subtitles for the deaf and hard of hearing also cover sound effects
MIN_CUE_SECONDS = 0.5
MAX_CUE_SECONDS = 8.0  # so that a watermark does not cover the whole movie
# Reading a track demuxes the whole file, so the search stops at a candidate that reaches both thresholds.
SUFFICIENT_LINE_COUNT = 200
SUFFICIENT_COVERAGE_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class SubtitleCandidate:
    """A subtitle file or an embedded track."""

    name: str
    language: str | None
    kinds: frozenset[str]
    read: Callable[[], tuple[Story, list[str]]]  # returns the story, and notes on invalid cues
    is_track: bool = False

    @property
    def is_forced(self) -> bool:
        return "forced" in self.kinds

    @property
    def is_dialogue(self) -> bool:
        return not self.is_forced and self.kinds.isdisjoint(EXCLUDED_KINDS)


type Rejections = dict[SubtitleCandidate, str]  # the reason for each


@dataclass(frozen=True)
class _Selection:
    candidate: SubtitleCandidate
    story: Story
    notes: list[str]


def select_subtitles(
    candidates: Sequence[SubtitleCandidate], language: str | None, location: object, duration: float | None = None
) -> ParsedStory:
    """Return the story of the best candidate, with a note on each unused file.

    `location` names the movie in errors, and `duration` is its length in seconds, if known.
    """
    rejections = {
        candidate: EXCLUDED_KINDS[kind]
        for candidate in candidates
        for kind in sorted(candidate.kinds & EXCLUDED_KINDS.keys())
    }
    eligible = [candidate for candidate in candidates if candidate not in rejections]
    language = language or _infer_language(eligible)
    rejections |= _reject_by_label(eligible, language, location)
    ranked = sorted((candidate for candidate in eligible if candidate not in rejections), key=_get_rank)
    selection = _select_by_coverage(ranked, language, duration, rejections)
    if selection is None:
        notes = [f"{candidate.name} is not used: {rejections[candidate]}." for candidate in candidates]
        return ParsedStory(build_story([]), "", notes)

    best = selection.candidate
    notes = list(selection.notes)
    higher_ranked = ranked[: ranked.index(best)]
    for candidate in candidates:
        # A movie often has dozens of tracks, so a track is reported only if it outranks the selected candidate.
        if candidate is not best and (not candidate.is_track or candidate in higher_ranked):
            reason = rejections.get(candidate) or f"{best.name} comes first, or covers more"
            notes.append(f"{candidate.name} is not used: {reason}.")
    if best.is_forced:
        notes.append(f"{best.name} has only signs or foreign speech, and there are no other subtitles in {language}.")
    return ParsedStory(selection.story, best.name, notes, is_forced=best.is_forced)


def _infer_language(candidates: Sequence[SubtitleCandidate]) -> str:
    """Return the language of the dialogue candidates (or else of the forced ones) if they agree, and else English."""
    dialogue_candidates = [candidate for candidate in candidates if candidate.is_dialogue]
    languages = {candidate.language for candidate in dialogue_candidates or candidates}
    sole_language = languages.pop() if len(languages) == 1 else None
    return sole_language or "en"


def _reject_by_label(candidates: Sequence[SubtitleCandidate], language: str, location: object) -> Rejections:
    """Reject the candidates in another language and, if any dialogue remains, the forced ones."""
    rejections = {
        candidate: f"it is in {candidate.language}"
        for candidate in candidates
        if candidate.language not in (language, None)
    }
    remaining = [candidate for candidate in candidates if candidate not in rejections]
    if not remaining and any(candidate.is_dialogue for candidate in candidates):
        languages = ", ".join(sorted({str(candidate.language) for candidate in candidates}))
        raise RwmnError(f"{location}: has subtitles in {languages}, but none in {language}. Choose with --language.")
    if any(candidate.is_dialogue for candidate in remaining):
        forced = [candidate for candidate in remaining if candidate.is_forced]
        rejections |= dict.fromkeys(forced, "it has only signs or foreign speech")
    return rejections


def _get_rank(candidate: SubtitleCandidate) -> tuple[bool, bool, bool]:
    return candidate.is_track, not candidate.language, "sdh" in candidate.kinds


def _select_by_coverage(
    candidates: Sequence[SubtitleCandidate], language: str, duration: float | None, rejections: Rejections
) -> _Selection | None:
    """Read `candidates` in order, and return the first unless a later one has clearly more coverage.

    Candidates that prove unsuitable are added to `rejections`. If none is selected, the first read error is raised.
    """
    best = None
    score_threshold = (False, 0.0)  # (is_expected_language, covered_seconds)
    errors = []
    for candidate in candidates:
        try:
            story, notes = candidate.read()
        except (RwmnError, OSError) as error:
            errors.append(error)
            rejections[candidate] = describe_error(error).rstrip(".")
            continue
        if not story.lines:
            rejections[candidate] = "it has no words"
            continue
        if len(candidates) == 1:
            return _Selection(candidate, story, notes)

        # Language detection can be wrong, so it lowers the score of an unlabelled candidate but does not exclude it.
        detected_language = candidate.language or guess_language(story.lines)
        is_expected_language = detected_language in (language, None)
        if not is_expected_language:
            rejections[candidate] = f"its detected language is {detected_language}"
        covered_seconds = _measure_coverage(story, duration or math.inf)
        if "sdh" in candidate.kinds:
            covered_seconds /= SDH_COVERAGE_DIVISOR
        if (is_expected_language, covered_seconds) > score_threshold:
            best = _Selection(candidate, story, notes)
            score_threshold = (is_expected_language, MIN_COVERAGE_RATIO * covered_seconds)
        has_sufficient_coverage = duration and covered_seconds >= SUFFICIENT_COVERAGE_FRACTION * duration
        if is_expected_language and has_sufficient_coverage and len(story.lines) >= SUFFICIENT_LINE_COUNT:
            break
    if best is None and errors:
        raise errors[0]
    return best


def _measure_coverage(story: Story, duration: float) -> float:
    """Return the length, in seconds, of the union of the cues' intervals within `duration`."""
    covered_seconds = 0.0
    covered_until = 0.0
    for start, end in zip(story.start, story.end, strict=True):
        clamped_end = min(max(end, start + MIN_CUE_SECONDS), start + MAX_CUE_SECONDS, duration)
        covered_seconds += max(0, clamped_end - max(start, covered_until))
        covered_until = max(covered_until, clamped_end)
    return covered_seconds
