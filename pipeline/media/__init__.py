"""Probing and decoding of video, audio and image files. ffmpeg and decord run in child processes."""
