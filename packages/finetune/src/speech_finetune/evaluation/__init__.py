"""Losses, decoding and scores."""

import speech_finetune._native  # noqa: F401
