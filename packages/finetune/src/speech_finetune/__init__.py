"""Fine-tune SeamlessM4T on your own recordings. Only the names here are public."""

from speech_finetune.api import check, evaluate, export, prepare, profiling_module, train, translate
from speech_finetune.errors import FinetuneError
from speech_finetune.results import DataReport, Prepared, Problem, Scores, TrainResult

__all__ = [
    "DataReport",
    "FinetuneError",
    "Prepared",
    "Problem",
    "Scores",
    "TrainResult",
    "check",
    "evaluate",
    "export",
    "prepare",
    "profiling_module",
    "train",
    "translate",
]
