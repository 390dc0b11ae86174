"""UnitY, assembled from fairseq2's modules. Parameter names are those of Meta's models."""

import speech_finetune._native  # noqa: F401
