"""The names of precisions. Each table maps a spelling to the usual one."""

from collections.abc import Mapping

import torch

from speech_precision.errors import PrecisionError, suggestion

HALF_DTYPES = (torch.bfloat16, torch.float16)

TRUE = {"bf16-true": "bf16-true", "fp16-true": "16-true", "16-true": "16-true"}
FLASH = {
    "bf16-flash": "bf16-flash",
    "fp16-flash": "fp16-flash",
    "bf16-automodel": "bf16-flash",
    "fp16-automodel": "fp16-flash",
}
MIXED = {"bf16-mixed": "bf16-mixed", "16-mixed": "16-mixed", "bf16": "bf16-mixed", "16": "16-mixed"}
LEFT_TO_LIGHTNING = (
    "32-true",
    "32",
    "64-true",
    "64",
    "transformer-engine",
    "transformer-engine-float16",
)
ALL = TRUE | FLASH | MIXED | {name: name for name in LEFT_TO_LIGHTNING}


def usual_name(precision: object, table: Mapping[str, str]) -> str:
    if str(precision) not in table:
        raise PrecisionError(
            f"precision cannot be {precision!r}.{suggestion(precision, table)} "
            f"Use one of {', '.join(table)}."
        )
    return table[str(precision)]


def half_dtype(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision.startswith("bf16") else torch.float16
