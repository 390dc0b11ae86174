"""From a manifest to batches. Foreign field names do not leave this package."""

import speech_finetune._native  # noqa: F401
