"""The `train` command. Only this package knows Lightning."""

import speech_finetune._native  # noqa: F401
