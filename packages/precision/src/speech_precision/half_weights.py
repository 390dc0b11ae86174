"""What the plugins with half-precision weights share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from speech_precision import flash, originals
from speech_precision.batches import cast_batch, checked_words
from speech_precision.errors import announce
from speech_precision.export import float32_state_dict, trained_value
from speech_precision.float32_parts import Choice, checked_choices
from speech_precision.loss_scaling import LossScaling
from speech_precision.master_weights import MasterWeights, half_parameters
from speech_precision.modules import cast_module
from speech_precision.names import half_dtype
from speech_precision.scaler import HysteresisScaler
from speech_precision.tensors import has_values, is_sharded

FIRST_SCALE = 2.0**15
"""The largest power of two in float16. A float16 loss overflows at any larger scale."""


class HalfWeights(LossScaling):
    _always_uses_masters = False

    def __init__(
        self,
        precision: str,
        audio_words: str | Iterable[str],
        keep_float32: Choice | Iterable[Choice],
        scaler: GradScaler | None,
    ) -> None:
        self._desired_input_dtype = half_dtype(precision)
        if scaler is None and self._desired_input_dtype == torch.float16:
            scaler = HysteresisScaler(init_scale=FIRST_SCALE)
        LossScaling.__init__(self, precision, scaler)
        self._audio_words = checked_words(audio_words)
        self._keep_float32 = checked_choices(keep_float32)
        self._module: nn.Module | None = None
        self._optimizers: list[Optimizer] = []
        self._is_fitting = False

    def convert_input(self, data: Any) -> Any:
        return cast_batch(data, self._desired_input_dtype, audio_words=self._audio_words)

    def convert_module(self, module: nn.Module) -> nn.Module:
        self._module = module
        if self._should_cast(module):
            plain = [p for p in module.parameters() if has_values(p) and p.dtype == torch.float32]
            before = {parameter: parameter.detach() for parameter in plain}
            cast_module(module, self._desired_input_dtype, keep_float32=self._keep_float32)
            for parameter, original in before.items():
                originals.remember(parameter, original)
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        # An evaluation brings the optimizers of the last fit.
        if [*map(id, optimizers)] != [*map(id, self._optimizers)]:
            if isinstance(model, DistributedDataParallel):
                originals.take_from_first_rank(model)
            self._optimizers = [self._prepare(optimizer) for optimizer in optimizers]
            self._is_fitting = True
        return model, list(self._optimizers), lr_schedulers

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store full-precision weights, so that `load_from_checkpoint` loses nothing either."""
        if self._module is not None and not any(map(is_sharded, self._module.parameters())):
            full, saved = (
                float32_state_dict(self._module, self._optimizers),
                checkpoint["state_dict"],
            )
            saved.update({name: full[name] for name in saved if name in full})

    def teardown(self) -> None:
        """Leave the trained values with the parameters, for a later fit's new optimizer."""
        if self._is_fitting:
            self._is_fitting = False
            for optimizer in self._optimizers:
                for parameter in filter(has_values, half_parameters(optimizer)):
                    if (trained := trained_value(parameter, optimizer)) is not None:
                        originals.remember(parameter, trained)

    def _should_cast(self, module: nn.Module) -> bool:
        return True

    def _prepare(self, optimizer: Optimizer) -> Optimizer:
        trained = [parameter for parameter in half_parameters(optimizer) if parameter.requires_grad]
        name = type(optimizer).__name__
        if flash.is_flash(optimizer):
            flash.start_from_originals(optimizer)
        elif isinstance(optimizer, MasterWeights) or not half_parameters(optimizer):
            pass
        elif self._always_uses_masters:
            return MasterWeights(flash.guarded(optimizer))
        elif self.scaler is not None:
            announce(f"{name} keeps float32 master weights, since float16 would lose its updates.")
            return MasterWeights(flash.guarded(optimizer))
        else:
            for parameter in trained:
                originals.forget(parameter)
            # Other libraries' optimizers may have a remedy of their own.
            if trained and type(optimizer).__module__.startswith("torch.optim"):
                announce(
                    f"{name} loses any update below about 1/500 of a bfloat16 weight. "
                    "speech_precision.make_optimizer builds an optimizer that keeps them."
                )
        return optimizer
