"""The notes and text lines that the summary of a run and the status of a cache share."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tqdm import tqdm

from pipeline.cache.format import FORMAT, PENDING
from pipeline.cache.migrations import describe_known_defect
from pipeline.planning.plan import Plan
from pipeline.runtime.messages import abbreviate_list
from pipeline.stages import INDEX_MODELS
from pipeline.stages.state import CacheState

MAX_LISTED_KEYS = 10  # in one line of text
MAX_LISTED_WORDLESS_KEYS = 100
MAX_NOTE_LENGTH = 2000  # characters, in text; --json has every note in full


def list_plan_notes(plan: Plan) -> list[str]:
    """Return the notes that the movies' entries and the shards hold."""
    entries = plan.state.entries
    notes = [note for entry in entries.values() for note in entry.get("notes", ())]
    for key, entry in entries.items():
        notes += [f"{key}: {note}" for story in entry["stories"].values() for note in story.get("notes", ())]

    untranscribed_count = 0 if plan.state.settings.speech else len(plan.state.list_keys_needing_transcript())
    if untranscribed_count:
        advice = f"`index`, or --speech {INDEX_MODELS['speech']}, transcribes them."
        notes.append(f"Movies with audio and no subtitles: {untranscribed_count}. {advice}")

    shard_notes = [
        (shard, line)
        for shard in sorted(plan.state.shards.keys() & plan.jobs)
        for line in (plan.state.shards[shard].get("note") or "").splitlines()
    ]
    return notes + format_groups("Note on", shard_notes)


def list_outdated_shards(plan: Plan) -> list[str]:
    """Return a note for each stage whose shards of an earlier format may be incomplete."""
    reasons = []
    for name, stage_plan in plan.stages.items():
        for job in stage_plan.jobs.values():
            stored = plan.state.shards.get(job.stored_shard)
            if stored and (defect := describe_known_defect(name, stored.get("decoding", FORMAT))):
                reasons.append((job.key, f"{defect}. Recompute it with --force --stage {name}, then run `index`."))
    return format_groups("Note on", reasons)


def get_subtitle_origins(state: CacheState) -> dict[str, str]:
    """Return the file, track or stage that each movie's subtitles came from, or "" if they have no words."""
    origins = {}
    for key, entry in state.entries.items():
        story = entry["stories"].get("subtitles", {})
        if story.get("digest", PENDING) != PENDING:
            origins[key] = story.get("origin", "its subtitles") if story["has_words"] else ""
    return origins


def get_stage_sizes(plan: Plan) -> dict[str, int]:
    """Return the bytes on disk of each stage's shards."""
    state = plan.state
    return {
        name: sum(state.shards[shard]["version"].size for shard in state.list_shards(stage_plan.stage.directory))
        for name, stage_plan in plan.stages.items()
    }


def format_subtitle_origins(origins: Mapping[str, str]) -> list[str]:
    """Return a line for each origin. In a large library, files that are named after their movies share one."""
    described_origins = []
    for key, origin in origins.items():
        stem = posixpath.basename(key)
        if len(origins) > MAX_LISTED_KEYS and origin.startswith(f"{stem}."):
            origin = f"NAME{origin.removeprefix(stem)}"
        if origin:
            described_origins.append((key, origin))
    lines = format_groups("words of", described_origins)
    if wordless_keys := [key for key, origin in origins.items() if not origin]:
        lines.append(f"No words: {abbreviate_list(wordless_keys, MAX_LISTED_WORDLESS_KEYS)}")
    return lines


def format_groups(label: str, reasons: Iterable[tuple[str, str]]) -> list[str]:
    """Return one line for each distinct reason in the (key, reason) pairs, with the keys that have it."""
    keys_by_reason = defaultdict(list)
    for key, reason in reasons:
        keys_by_reason[reason].append(key)
    return [f"{label} {abbreviate_list(keys, MAX_LISTED_KEYS)}: {reason}" for reason, keys in keys_by_reason.items()]


def format_note(note: str) -> str:
    return note if len(note) <= MAX_NOTE_LENGTH else f"{note[:MAX_NOTE_LENGTH]}... (see --json)"


def format_size(byte_count: int) -> str:
    return f"{tqdm.format_sizeof(byte_count, 'B')} on disk" if byte_count else "nothing on disk"
