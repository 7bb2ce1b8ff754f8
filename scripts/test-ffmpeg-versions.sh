#!/bin/sh
# Run the quickest video tests with the oldest and the newest ffmpeg that users have, from conda-forge.
set -eu
cd "$(dirname "$0")/.."
if ! command -v micromamba >/dev/null; then
    echo "No micromamba, so ffmpeg 4.4 and 9 are not tested." >&2
    exit
fi
modules="test_audio.py or test_colour.py or test_discontinuities.py or test_images.py or test_probe.py"
keywords="rotated or open_gop or broadcast or two_video_streams or track"
for version in 4.4 9; do
    prefix=$PWD/.venv/ffmpeg-$version
    [ -x "$prefix/bin/ffmpeg" ] || micromamba create -qy -p "$prefix" --override-channels -c conda-forge "ffmpeg=$version"
    PATH=$prefix/bin:$PATH .venv/bin/pytest -q tests/pipeline/media tests/pipeline/text -k "$modules or $keywords"
done
