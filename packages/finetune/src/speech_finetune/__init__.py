"""Fine-tune SeamlessM4T on your own recordings. Only the names here are public."""

from speech_finetune.api import evaluate, profiling_module, train, translate
from speech_finetune.errors import FinetuneError
from speech_finetune.results import Scores, TrainResult

__all__ = [
    "FinetuneError",
    "Scores",
    "TrainResult",
    "evaluate",
    "profiling_module",
    "train",
    "translate",
]
