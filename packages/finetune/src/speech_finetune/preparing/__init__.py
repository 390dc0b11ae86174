"""The `prepare` command: units and durations from target recordings."""

import speech_finetune._native  # noqa: F401
