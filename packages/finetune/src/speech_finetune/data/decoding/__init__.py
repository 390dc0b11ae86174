"""Decoding audio files with FFmpeg, from their start or from any sample."""
