"""Every rule about an earlier cache format. No migration rewrites a shard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.runtime.digests import compute_digest

# Format 3 renamed these keys of the manifest.
MANIFEST_KEYS = {"gone": "orphaned_movies"}
ORIGIN_KEYS = {"questions": "question_count"}
STORY_KEYS = {"wants_speech": "needs_transcript", "made_as": "shard_fingerprint"}
ENTRY_KEYS = {
    "footage": "video_digests",
    "footage_error": "video_error",
    "video": "media_path",
    "picture": "image_digest",
    "picture_error": "image_error",
    "shelf": "shard_index",
}

# What the shards of formats 1 and 2 may lack, by stage.
KNOWN_DEFECTS = {
    "speech": "its transcript is from an earlier release, which could omit speech",
    "pictures": "its keyframes are from an earlier release, which could miss short or dissolving shots",
}


def upgrade_manifest(manifest: dict[str, Any], version: int) -> None:
    """Convert the parsed JSON of a manifest of format `version` to the current format, in place."""
    if version < 2 and any(shard.startswith(("frames/", "images/")) for shard in manifest["shards"]):
        manifest["settings"]["precision"] = "float"  # format 1 had no int8
    if version >= 3:
        return
    _rename_keys(manifest, MANIFEST_KEYS)
    for origin in manifest["origins"]:
        _rename_keys(origin, ORIGIN_KEYS)
        question_file = origin.pop("question_file", None)
        origin.setdefault("question_files", [question_file] if question_file else [])
        origin.setdefault("fields", {})
    for entry in (*manifest["movies"].values(), *manifest.get("orphaned_movies", {}).values()):
        _rename_keys(entry, ENTRY_KEYS)
        for story in entry["stories"].values():
            _rename_keys(story, STORY_KEYS)
        subtitles = entry["stories"].get("subtitles", {})
        if version < 2 and entry["video_digests"] and subtitles.get("has_words") is False:
            subtitles["needs_transcript"] = True  # format 1 did not record whether a video has audio


def _rename_keys(fields: dict[str, Any], new_keys: Mapping[str, str]) -> None:
    for key in fields.keys() & new_keys:
        fields[new_keys[key]] = fields.pop(key)


def migrate_checkpoints(checkpoint_directory: Path) -> None:
    """Move the checkpoints of format 1, where only `frames` had any, into that stage's subdirectory."""
    for path in list(checkpoint_directory.glob("*/*.h5")):
        stage_directory = path.with_name("frames")
        stage_directory.mkdir(exist_ok=True)
        path.replace(stage_directory / path.name)


def get_decoding_version(attributes: Mapping[str, Any]) -> int:
    """Return the format whose decoder read the shard's media file."""
    return int(attributes.get("decoding", attributes["format"]))


def get_stored_precision(attributes: Mapping[str, Any]) -> str:
    """Return the precision of a backbone shard. Format 1 used floating point, and did not record which."""
    return str(attributes.get("precision", "float"))


def describe_decoding_change(path: Path, decoding_version: int) -> str:
    """Return how format `decoding_version` decoded the video `path` wrongly, or "" if it gave today's frames."""
    from pipeline.media.colour import Colour
    from pipeline.media.orientation import get_mirror_filters
    from pipeline.media.probe import probe_video, select_video_stream
    from pipeline.media.streams import read_media_info

    if decoding_version >= 3:
        return ""
    info = read_media_info(path)
    stream = select_video_stream(info)
    if get_mirror_filters(stream):
        return "its mirroring display matrix was not always applied"
    if decoding_version == 2:
        return ""
    colour = Colour.from_stream(stream)
    if colour != Colour():
        return "its HDR was not tone-mapped" if colour.hdr else "its colours were read as BT.601, not BT.709"
    if info.is_recording and (info.origin < 0 or probe_video(path).max_timestamp_step):
        return "the discontinuities of its clock were not removed"
    return ""


def describe_known_defect(stage_name: str, decoding_version: int) -> str | None:
    """Return what a shard or checkpoint of this stage and format may lack, whatever its media file."""
    return KNOWN_DEFECTS.get(stage_name) if decoding_version < 3 else None


def has_format_1_encoder(shard_settings: Mapping[str, Any], encoder: str) -> bool:
    """Return True for an `encode` shard of format 1, which names `encoder` instead of storing its digest."""
    return shard_settings.get("encoder") == encoder


def is_current_format_1_encoding(path: Path, fingerprint: str | None, story_digest: str, encoder: str) -> bool:
    """Return True if `path` is a format 1 encoding of this story, and `encoder` has no newer weight files."""
    if fingerprint != compute_digest({"story": story_digest, "encoder": encoder}):
        return False
    weight_files = (file for pattern in ("*.safetensors", "*.bin") for file in Path(encoder).rglob(pattern))
    return all(file.stat().st_mtime <= path.stat().st_mtime for file in weight_files)
