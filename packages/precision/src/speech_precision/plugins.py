"""The precision plugins for Lightning's `Trainer`."""

from collections.abc import Iterable
from typing import cast

from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision
from torch import nn
from torch.amp.grad_scaler import GradScaler

from speech_precision import names
from speech_precision.batches import AUDIO_WORDS
from speech_precision.float32_parts import Choice
from speech_precision.half_weights import HalfWeights
from speech_precision.loss_scaling import LossScaling
from speech_precision.modules import is_plain_float32
from speech_precision.scaler import HysteresisScaler


class HalfPrecisionForAudio(HalfWeights, HalfPrecision):
    """`bf16-true` or `fp16-true`: Lightning's `HalfPrecision`, except that audio is spared.

    As there, the default dtype is half precision inside each step and `configure_model`.
    `audio_words` is as for `cast_batch`, and `keep_float32` as for `cast_module`. float16 gets loss
    scaling, with `scaler` if one is given.
    """

    def __init__(
        self,
        precision: str = "16-true",
        *,
        audio_words: str | Iterable[str] = AUDIO_WORDS,
        keep_float32: Choice | Iterable[Choice] = (),
        scaler: GradScaler | None = None,
    ) -> None:
        super().__init__(names.usual_name(precision, names.TRUE), audio_words, keep_float32, scaler)


class FlashPrecision(HalfWeights):
    """`bf16-flash` or `fp16-flash`: half-precision weights, without autocast or a default dtype.

    A module is cast only if all its floating tensors are plain float32, so one that has been cast
    in part, or sharded, keeps the dtypes that it was given. The arguments are those of
    `HalfPrecisionForAudio`.
    """

    def __init__(
        self,
        precision: str = "bf16-flash",
        *,
        audio_words: str | Iterable[str] = AUDIO_WORDS,
        keep_float32: Choice | Iterable[Choice] = (),
        scaler: GradScaler | None = None,
    ) -> None:
        name = names.usual_name(precision, names.FLASH)
        super().__init__(name, audio_words, keep_float32, scaler)

    def _should_cast(self, module: nn.Module) -> bool:
        return is_plain_float32(module)


class MegatronO2Precision(HalfWeights):
    """`megatron_amp_O2`: half-precision weights, and float32 master weights for any optimizer.

    `precision` is `16-mixed` or `bf16-mixed`, or an older spelling. There is no autocast. The other
    arguments are those of `HalfPrecisionForAudio`.
    """

    _always_uses_masters = True

    def __init__(
        self,
        precision: str | int,
        *,
        audio_words: str | Iterable[str] = AUDIO_WORDS,
        keep_float32: Choice | Iterable[Choice] = (),
        scaler: GradScaler | None = None,
    ) -> None:
        name = names.usual_name(precision, names.MIXED)
        super().__init__(name, audio_words, keep_float32, _megatron_scaler(name, scaler))


class MegatronMixedPrecision(LossScaling, MixedPrecision):  # type: ignore[misc]
    """Autocast over float32 weights, with a `HysteresisScaler` for float16, on a CPU too.

    `precision` is `16-mixed` or `bf16-mixed`, or an older spelling.
    """

    def __init__(self, precision: str | int, *, scaler: GradScaler | None = None) -> None:
        name = names.usual_name(precision, names.MIXED)
        super().__init__(name, _megatron_scaler(name, scaler))
        self.device = "cpu"

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Only now is the device known."""
        self.device = cast(LightningModule, module).trainer.strategy.root_device.type
        return module


def _megatron_scaler(precision: str, given: GradScaler | None) -> GradScaler | None:
    return HysteresisScaler() if given is None and precision == "16-mixed" else given
