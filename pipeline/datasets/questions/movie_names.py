"""Resolve the movie names in a question file to movie keys."""

import difflib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from posixpath import basename, splitext

from pipeline.datasets.listing import AUDIO, SUBTITLES, VIDEOS

MOVIE_EXTENSIONS = frozenset((*VIDEOS, *AUDIO, *SUBTITLES, ".txt"))
MAX_LISTED_NAMES = 5
MAX_LISTED_KEYS = 3
MAX_NAME_LENGTH = 200
# The names by which a key can be referenced, in ascending order of precedence.
KEY_TRANSFORMS: tuple[Callable[[str], str], ...] = (lambda key: basename(key).casefold(), str.casefold, basename, str)


class KeyResolver:
    """Looks up keys by path or base name, in any letter case. Present keys take precedence over absent ones."""

    def __init__(self, present_keys: Set[str], absent_keys: Set[str]) -> None:
        self._keys_by_name: dict[str, list[str]] = {}
        for keys in (absent_keys, present_keys):
            for transform in KEY_TRANSFORMS:
                keys_by_name = defaultdict(list)
                for key in keys:
                    keys_by_name[transform(key)].append(key)
                self._keys_by_name |= keys_by_name

    def resolve_key(self, name: str) -> str | None:
        """Return the key that `name` refers to, or None. Raise ValueError if it is ambiguous."""
        keys = self._keys_by_name.get(name) or self._find_variant_keys(name)
        if len(keys) > 1:
            alternatives = " or ".join(sorted(keys)[:MAX_LISTED_KEYS])
            raise ValueError(f"{name!r} could be {alternatives}. Give its path relative to the data set directory.")
        return keys[0] if keys else None

    def _find_variant_keys(self, name: str) -> list[str]:
        variants = list_name_variants(name)
        for variant in (*variants, *map(str.casefold, variants)):
            if variant in self._keys_by_name:
                return self._keys_by_name[variant]
        return []


def list_name_variants(name: str) -> tuple[str, str]:
    """Return `name` in NFC, and as a POSIX path without the extension of a media or story file."""
    name = unicodedata.normalize("NFC", name)
    path = name.replace("\\", "/").removeprefix("./")
    stem, extension = splitext(path)
    return name, stem if extension.lower() in MOVIE_EXTENSIONS else path


def describe_unknown_names(names: Sequence[str], keys: Set[str]) -> str:
    """Return the first few `names`, each with the most similar of `keys`."""
    keys_by_name = {basename(key).casefold(): key for key in sorted(keys)}
    keys_by_name |= {key.casefold(): key for key in keys}
    descriptions = []
    for name in names[:MAX_LISTED_NAMES]:
        name = name[:MAX_NAME_LENGTH]
        close_names = difflib.get_close_matches(name.casefold(), keys_by_name, 1)
        suggestion = f" (did you mean {keys_by_name[close_names[0]]}?)" if close_names else ""
        descriptions.append(f"{name!r}{suggestion}")
    omitted_count = len(names) - len(descriptions)
    return ", ".join(descriptions) + (f" and {omitted_count} more" if omitted_count else "")
