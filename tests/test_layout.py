from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_directory_has_more_than_14_files():
    paths = (path for package in ("pipeline", "model", "tests", "benchmarks") for path in (ROOT / package).rglob("*.*"))
    counts = Counter(path.parent for path in paths if path.suffix != ".pyc")
    assert max(counts.values()) <= 14, counts.most_common(3)
