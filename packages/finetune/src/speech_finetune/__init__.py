"""Fine-tune SeamlessM4T on your own recordings. Only the names here are public."""

from speech_finetune.api import check, evaluate, export, profiling_module, train, translate
from speech_finetune.errors import FinetuneError
from speech_finetune.results import DataReport, Problem, Scores, TrainResult

__all__ = [
    "DataReport",
    "FinetuneError",
    "Problem",
    "Scores",
    "TrainResult",
    "check",
    "evaluate",
    "export",
    "profiling_module",
    "train",
    "translate",
]
