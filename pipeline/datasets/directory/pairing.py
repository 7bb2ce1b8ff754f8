"""Pair subtitle files with videos. A file is paired only if its path identifies exactly one video.

The rules, in order:

1. The file has the video's name, plus a label: `movie.en.srt`, `Subs/movie.srt`.
2. The name is only a label, and its directory has one video or is named after one: `Subs/2_English.srt`.
3. The file is in a subtitle directory, and a video in a parallel directory has its stem: `subs/a.srt`, `videos/a.mp4`.
4. Both are release names of one movie or episode: `Dock - 1x02.srt`, `Dock.S01E02.720p.mkv`.
5. The directory has one video, and one of the two names gives no title: `rip.avi`, `The Fog.srt`.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import combinations

from pipeline.datasets.directory.subtitle_names import (
    SUBTITLE_DIRECTORIES,
    is_in_subtitle_directory,
    parse_label_only_name,
    split_label,
    strip_subtitle_directories,
)
from pipeline.datasets.directory.titles import (
    get_extra_kind,
    is_generic_name,
    is_generic_subtitle_name,
    normalise_title,
    parse_release,
)
from pipeline.datasets.listing import Entry
from pipeline.media.labels import Label, parse_label, to_language_code
from pipeline.records import SubtitleFile

LABEL_SEPARATORS = "._- [("
MAX_RELEASE_NAMES = 2000  # in one directory: guessit takes 5 ms for each
SCENE_ABBREVIATION = re.compile(r"[a-z\d]+-[a-z\d.-]+")  # grp-tf-720p
SEASON_DIRECTORY = re.compile(r"(?:season|series|s)[ ._]?(\d{1,3})", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    """A movie with a video or audio file."""

    key: str
    directory: str  # where its subtitles are expected, relative to the data set root
    stem: str
    aliases: tuple[str, ...] = ()  # other paths that its subtitles may be named after
    is_audio: bool = False
    is_dvd: bool = False
    is_bonus_title: bool = False  # any title of a DVD but the largest
    is_removed: bool = False  # the file is deleted, but the cache has its frames

    @classmethod
    def from_key(cls, key: str, is_audio: bool = False, is_removed: bool = False) -> Target:
        directory, stem = posixpath.split(key)
        return cls(key, directory, stem, is_audio=is_audio, is_removed=is_removed)

    @property
    def is_extra(self) -> bool:
        return self.is_bonus_title or get_extra_kind(self.stem) is not None


class NameIndex:
    """Targets by key and alias. An exact name takes precedence over one in another letter case."""

    def __init__(self, targets: Iterable[Target]) -> None:
        exact = {name: target for target in targets for name in (*target.aliases, target.key)}
        self._targets = {name.casefold(): target for name, target in exact.items()} | exact

    def get_target(self, name: str) -> Target | None:
        return self._targets.get(name) or self._targets.get(name.casefold())

    def find_target(self, name: str, allow_trailing_words: bool = False) -> tuple[Target, Label] | None:
        """Return the target whose name is the longest prefix of `name` that only a label follows, and that label.

        With `allow_trailing_words`, anything may follow a language: `movie.eng.GROUP`.
        """
        for end in range(len(name), name.rfind("/") + 1, -1):
            if end < len(name) and name[end] not in LABEL_SEPARATORS:
                continue
            target = self.get_target(name[:end])
            if target is None:
                continue
            suffix = name[end:]
            label = parse_label(suffix)
            if not label.has_other_words or (allow_trailing_words and _starts_with_language(suffix)):
                return target, label
        return None


@dataclass
class SubtitleGroup:
    """Subtitle files that differ only in their labels. If no target fits, they are a text-only movie called `key`."""

    key: str
    files: list[tuple[Entry, Label]] = field(default_factory=list)

    @property
    def stem(self) -> str:
        return posixpath.basename(self.key)

    @property
    def directory(self) -> str:
        return posixpath.dirname(strip_subtitle_directories(self.key))

    @property
    def is_label_only(self) -> bool:
        entry, _ = self.files[0]
        return parse_label_only_name(entry.name) is not None


def pair_subtitles(
    entries: Iterable[Entry],
    targets: Sequence[Target],
    cached_keys: Container[str],
    get_referenced: Callable[[], Set[str]],
) -> tuple[dict[str, list[SubtitleFile]], list[str]]:
    """Return the subtitle files by movie key, and a note on those that became text-only movies.

    Rules 2 to 5 do not apply to a file whose name is in `get_referenced()`, the movie names in the questions.
    """
    index = NameIndex(targets)
    files_by_key: dict[str, list[SubtitleFile]] = defaultdict(list)
    groups: dict[str, SubtitleGroup] = {}
    for entry in entries:
        match = index.find_target(entry.name) or index.find_target(strip_subtitle_directories(entry.name))
        if match:
            target, label = match
            files_by_key[target.key].append(SubtitleFile(entry.path, label.language, label.kinds))
        else:
            key, label = split_label(entry, cached_keys)
            groups.setdefault(key, SubtitleGroup(key)).files.append((entry, label))

    inferred = Matcher(targets, index, files_by_key, cached_keys).match_groups(groups.values())
    has_media = any(not target.is_removed for target in targets)
    unpaired_names = []
    for key, group in groups.items():
        if key in inferred and get_referenced().isdisjoint((key, group.stem)):
            files_by_key[inferred[key].key] += [_create_inferred_file(entry, label) for entry, label in group.files]
            continue
        files_by_key[key] += [SubtitleFile(entry.path, label.language, label.kinds) for entry, label in group.files]
        if has_media and key not in get_referenced():
            unpaired_names += [entry.name + entry.path.suffix for entry, _ in group.files]
    if not unpaired_names:
        return files_by_key, []
    return files_by_key, [
        f"No video matches these subtitles, so each is a text-only movie: {', '.join(unpaired_names)}"
    ]


class Matcher:
    """Rules 2 to 5. `named_files` is the result of rule 1."""

    def __init__(
        self,
        targets: Sequence[Target],
        index: NameIndex,
        named_files: Mapping[str, list[SubtitleFile]],
        cached_keys: Container[str],
    ) -> None:
        self._index = index
        self._cached_keys = cached_keys
        self._keys_with_subtitles = set(named_files)
        self._keys_with_unlabelled_subtitles = {
            key for key, files in named_files.items() if any(not file.kinds and not file.language for file in files)
        }
        self._targets_by_directory: dict[str, list[Target]] = defaultdict(list)
        self._targets_by_stem: dict[str, list[Target]] = defaultdict(list)
        for target in targets:
            self._targets_by_directory[target.directory].append(target)
            self._targets_by_stem[target.stem.casefold()].append(target)

    def match_groups(self, groups: Iterable[SubtitleGroup]) -> dict[str, Target]:
        """Return the target of each group that has one, by the group's key."""
        groups_by_directory = defaultdict(list)
        for group in groups:
            groups_by_directory[group.directory].append(group)
        matches: dict[str, Target] = {}
        for directory, siblings in groups_by_directory.items():
            matches |= self._match_directory(directory, siblings)
        return matches

    def _match_directory(self, directory: str, groups: list[SubtitleGroup]) -> dict[str, Target]:
        candidates = self._get_candidates(directory)
        sole_target = _select_target(candidates)
        matches = {}
        titled_groups = []
        for group in groups:
            if candidates and group.is_label_only:
                # The Subs directory of a release is for its main feature, even if only the sample is left.
                if sole_target and not (sole_target.is_extra and is_in_subtitle_directory(group.key)):
                    matches[group.key] = sole_target
            elif target := self._match_parallel_directory(group):
                matches[group.key] = target
            else:
                titled_groups.append(group)

        matches |= self._match_releases(titled_groups, candidates)
        if sole_target:
            for group in titled_groups:
                if group.key not in matches and self._fits_sole_target(group, sole_target, len(titled_groups)):
                    matches[group.key] = sole_target
        return matches

    def _get_candidates(self, directory: str) -> list[Target]:
        """Return the targets in `directory`, and the one that it is named after unless it has a main video."""
        candidates = self._targets_by_directory[directory]
        named_target = self._index.get_target(directory)
        if named_target and all(target.is_extra or target.is_audio for target in candidates):
            candidates = list(dict.fromkeys([*candidates, named_target]))
        return candidates

    def _match_parallel_directory(self, group: SubtitleGroup) -> Target | None:
        if not is_in_subtitle_directory(group.key):
            return None
        same_stem_targets = self._targets_by_stem[group.stem.casefold()]
        return _select_target([target for target in same_stem_targets if _is_in_parallel_directory(group, target)])

    def _match_releases(self, groups: list[SubtitleGroup], candidates: list[Target]) -> dict[str, Target]:
        open_targets = [target for target in candidates if target.key not in self._keys_with_unlabelled_subtitles]
        if not open_targets or len(open_targets) + len(groups) > MAX_RELEASE_NAMES:
            return {}
        closed_targets = [target for target in candidates if target.key in self._keys_with_unlabelled_subtitles]
        groups_by_target = defaultdict(list)
        for group in groups:
            target = _select_target([target for target in open_targets if _is_same_release(group, target)])
            if target and not any(_is_ambiguous(group, target, other) for other in closed_targets):
                groups_by_target[target].append(group)

        matches: dict[str, Target] = {}
        for target, matched_groups in groups_by_target.items():
            # S01E01.mkv fits both Dock.S01E01.srt and Pier.S01E01.srt, which cannot both be right.
            releases = [parse_release(group.stem) for group in matched_groups]
            if all(first.matches(second) for first, second in combinations(releases, 2)):
                matches |= {group.key: target for group in matched_groups}
        return matches

    def _fits_sole_target(self, group: SubtitleGroup, target: Target, titled_group_count: int) -> bool:
        is_in_named_directory = group.directory != target.directory
        if not is_in_named_directory and (target.is_removed or group.key in self._cached_keys):
            return False
        is_in_dedicated_directory = is_in_named_directory or is_in_subtitle_directory(group.key)
        if not is_in_dedicated_directory and target.key in self._keys_with_subtitles:
            return False
        if _differ_only_in_numbers(group.stem, target.stem):
            return False
        if is_generic_subtitle_name(group.stem) or (is_in_named_directory and group.stem.isdigit()):
            if is_in_dedicated_directory and target.is_extra:
                return False
            return is_in_dedicated_directory or titled_group_count == 1
        has_target_prefix = group.stem.casefold().startswith(target.stem.casefold())
        if has_target_prefix and _starts_with_language(group.stem[len(target.stem) :]):
            return True
        return titled_group_count == 1 and _can_have_title(target, group)


def _select_target(targets: list[Target]) -> Target | None:
    """Return the only target of the best rank, or None: a main video outranks audio, and both outrank extras.

    A present file outranks a removed one, whose key is usually its former name.
    """

    def get_rank(target: Target) -> tuple[bool, bool, bool]:
        return target.is_extra, target.is_audio, target.is_removed

    best_rank = min(map(get_rank, targets), default=None)
    best_targets = [target for target in targets if get_rank(target) == best_rank]
    return best_targets[0] if len(best_targets) == 1 else None


def _is_in_parallel_directory(group: SubtitleGroup, target: Target) -> bool:
    """Return True if `target`, which has the stem of `group`, is where the group's subtitle directory applies."""
    directories = group.key.casefold().split("/")[:-1]
    target_directories = target.directory.casefold().split("/")
    depth = next(index for index, name in enumerate(directories) if name in SUBTITLE_DIRECTORIES)
    if target_directories[:depth] != directories[:depth]:
        return False
    # subs/Dock/E01.srt is not for videos/Pier/E01.mkv, but subs/en/E01.srt may be.
    if all(name in target_directories or to_language_code(name) for name in directories[depth + 1 :]):
        return True
    release = parse_release(group.stem)
    if is_generic_name(group.stem) or not release.title:
        return False
    # Any show may have a Pilot, so the stem must be a full release name unless no directory can contradict it.
    is_full_name = "year" in release.properties or "season" in release.properties
    return is_full_name or all(is_generic_name(name) for name in target_directories[depth:] if name)


def _is_same_release(group: SubtitleGroup, target: Target) -> bool:
    subtitle_release = parse_release(group.stem)
    video_release = parse_release(target.stem)
    if target.is_bonus_title or not subtitle_release.matches(video_release):
        return False
    # The directories give what a name such as E01 omits.
    directories = [name for name in target.directory.split("/") if name]
    season = SEASON_DIRECTORY.fullmatch(directories[-1]) if directories else None
    has_season = "season" in video_release.properties
    if season and not has_season and subtitle_release.properties.get("season") not in (None, int(season[1])):
        return False
    if video_release.title or not subtitle_release.title:
        return True
    show_names = [name for name in directories if not is_generic_name(name)]
    return not show_names or any(parse_release(name).title == subtitle_release.title for name in show_names)


def _is_ambiguous(group: SubtitleGroup, target: Target, other: Target) -> bool:
    """Return True if `group` also fits `other`, a different movie than `target`: the remake, or another show."""
    if parse_release(group.stem).title not in normalise_title(other.stem):  # saves a call of guessit
        return False
    return _is_same_release(group, other) and not parse_release(other.stem).matches(parse_release(target.stem))


def _can_have_title(target: Target, group: SubtitleGroup) -> bool:
    """Return True if the name of `target` gives no title, and its directory gives no other than that of `group`."""
    subtitle_release = parse_release(group.stem)
    directory_release = parse_release(posixpath.basename(target.directory))
    if target.is_extra or subtitle_release.extra_kind:
        return False
    if target.is_dvd and target.key == group.directory:  # the directory's name is often a volume label
        return True
    if is_generic_name(target.stem):
        # Only a year tells a movie's directory from one such as Unsorted.
        return "year" not in directory_release.properties or directory_release.matches(subtitle_release)
    if not SCENE_ABBREVIATION.fullmatch(target.stem) or parse_release(target.stem).conflicts_with(subtitle_release):
        return False
    return directory_release.matches(subtitle_release)


def _differ_only_in_numbers(first: str, second: str) -> bool:
    return re.sub(r"\d+", "0", first.casefold()) == re.sub(r"\d+", "0", second.casefold())


def _starts_with_language(suffix: str) -> bool:
    """Return True if `suffix` starts with a language tag, as in `.eng.GROUP`. In `.No.Return`, it is a word."""
    match = re.match(r"(?:[._]| ?[\[(])([a-z]{2,3}|[A-Za-z]{4,}|[A-Z]{3})(?![^\W_])", suffix)
    return bool(match and to_language_code(match[1]))


def _create_inferred_file(entry: Entry, label: Label) -> SubtitleFile:
    """Return the file with the label that its whole name gives, now that the name is cached_keys not to be a key."""
    if whole_label := parse_label_only_name(entry.name):
        return SubtitleFile(entry.path, whole_label.language, whole_label.kinds)
    release = parse_release(posixpath.basename(entry.name), ".srt")
    language = label.language or to_language_code(str(release.properties.get("subtitle_language") or ""))
    return SubtitleFile(entry.path, language, label.kinds)
