"""Removes the timestamp discontinuities of MPEG recordings, so that times match continuous playback."""

import numpy as np

# A step between consecutive timestamps outside these bounds is a discontinuity. The upper bound is ffmpeg's default.
MIN_STEP_SECONDS = -0.5
MAX_STEP_SECONDS = 10.0
# The timestamps of interleaved streams differ by up to this much.
INTERLEAVING_SECONDS = 2


def find_discontinuities(packets: np.ndarray, stream_index: int) -> tuple[np.ndarray, float | None]:
    """Return the seconds to subtract from each packet of the stream, and the largest step that is continuous.

    That step is None if there is no discontinuity. A gap during which another stream continues is not one.
    """
    is_in_stream = packets["stream_index"] == stream_index
    stream_dts = packets["dts"][is_in_stream]
    other_dts = np.sort(packets["dts"][~is_in_stream])
    valid_indices = np.flatnonzero(~np.isnan(stream_dts))
    timestamps = stream_dts[valid_indices]
    steps = np.diff(timestamps)

    # Another stream continues through a gap if it has at least one packet a second there.
    gap_starts = np.searchsorted(other_dts, timestamps[:-1] + INTERLEAVING_SECONDS)
    gap_ends = np.searchsorted(other_dts, timestamps[1:] - INTERLEAVING_SECONDS)
    is_covered = gap_ends - gap_starts >= steps - 2 * INTERLEAVING_SECONDS
    is_discontinuous = (steps < MIN_STEP_SECONDS) | ((steps > MAX_STEP_SECONDS) & ~is_covered)

    jumps = np.zeros(len(stream_dts))
    if not is_discontinuous.any():
        return jumps, None
    jumps[valid_indices[1:][is_discontinuous]] = steps[is_discontinuous] - np.median(steps)
    max_step = max(MAX_STEP_SECONDS, steps[~is_discontinuous].max(initial=0) + 1)
    return jumps.cumsum(), max_step


def build_continuity_expression(max_step: float, normal_step: float | str) -> str:
    """Return an expression for ffmpeg's setpts or asetpts filter that replaces each discontinuity by `normal_step`.

    Both steps are in seconds. `normal_step` may itself be an expression.
    """
    step = f"if(between(T-PREV_INT,{MIN_STEP_SECONDS},{max_step}),PTS-PREV_INPTS,{normal_step}/TB)"
    return f"if(isnan(PREV_INPTS),PTS,PREV_OUTPTS+{step})"
