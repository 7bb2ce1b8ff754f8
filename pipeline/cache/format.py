"""The version of the cache's format, and the names of its files. features/README.md describes their content."""

FORMAT = 3

MANIFEST_FILE = "manifest.json"
QUESTIONS_FILE = "questions.jsonl"
SCAN_CACHE_FILE = ".memo.json"
LOCK_FILE = ".lock"
SCRATCH_DIRECTORY = ".scratch"
CHECKPOINT_DIRECTORY = ".parts"

FUSED_WIDTH = 4096
IMAGES_PER_SHARD = 1000

# The fingerprint of a job whose inputs are not known yet. No stored shard has it.
PENDING = "pending"
# The job setting that maps clip IDs to media digests. Its spelling is hashed into stored fingerprints.
MEDIA_SETTING = "footage"


def get_vectors_shard(name: str) -> str:
    return f"vectors/{name}.h5"


def get_text_shard(source: str, key: str) -> str:
    return f"text/{source}/{key}.h5"


def get_frames_shard(key: str) -> str:
    return f"frames/{key}.h5"


def get_encoded_shard(source: str, key: str) -> str:
    """`source` is a story source, or `questions`."""
    return f"encoded/{source}/{key}.h5"


def get_images_shard(shard_index: int | str) -> str:
    return f"images/{shard_index}.h5"


def get_movie_shard(key: str) -> str:
    return f"movie/{key}.h5"


def get_speech_shard(key: str) -> str:
    return f"speech/{key}.h5"


def get_pictures_shard(key: str) -> str:
    return f"pictures/{key}.h5"


def get_choices_shard(key: str) -> str:
    return f"choices/{key}.h5"
