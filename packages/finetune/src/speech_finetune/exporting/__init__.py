"""Models for other libraries."""

import speech_finetune._native  # noqa: F401
