"""Error handling in parallel decoding. test_decoding.py checks the decoded frames."""

import numpy as np
import pytest

from pipeline.errors import RwmnError
from pipeline.media.decoding import pool as decoder_pool
from pipeline.media.decoding.pool import DecoderPool


def test_failed_source_stops_the_other_sources(monkeypatch):
    monkeypatch.setattr(decoder_pool, "MAX_QUEUED_FRAMES", 2)
    failing_index = 2
    running_indices = set()

    def generate_frames(source_index):
        running_indices.add(source_index)
        try:
            if source_index == failing_index:
                raise RwmnError("damaged")
            while True:
                yield source_index, np.empty(0)
        finally:
            running_indices.remove(source_index)

    with pytest.raises(RwmnError, match="damaged"):
        list(DecoderPool(3).run_decoders([generate_frames(index) for index in range(6)]))
    assert not running_indices
