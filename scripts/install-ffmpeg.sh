#!/bin/sh
# Install ffmpeg unless it is on PATH: by apt, brew or conda-forge. Never asks for a password.

found() { command -v ffmpeg >/dev/null && command -v ffprobe >/dev/null; }
has() { command -v "$1" >/dev/null; }

found && exit
echo "Installing ffmpeg." >&2
if has apt-get; then
    [ "$(id -u)" = 0 ] || sudo="sudo -n"
    $sudo sh -c 'apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends ffmpeg' >/dev/null
    line="sudo apt-get install ffmpeg"
fi
if ! found && has brew; then
    brew install ffmpeg >&2
    line="brew install ffmpeg"
fi
for conda in micromamba mamba conda; do
    if ! found && has $conda && $conda create -qy -p "$PWD/.venv/ffmpeg" --override-channels -c conda-forge ffmpeg >&2; then
        ln -sf ../ffmpeg/bin/ffmpeg ../ffmpeg/bin/ffprobe .venv/bin/
    fi
done
found && exit
echo "ffmpeg is missing, and could not be installed. Run: ${line:-conda install -c conda-forge ffmpeg}" >&2
exit 1
