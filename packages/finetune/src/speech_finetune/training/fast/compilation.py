"""Compiling a model layer by layer, so that each kind of layer is compiled only once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from speech_finetune.model.unity import UnitY
from speech_finetune.progress import progress_bar

_FEWEST_PARAMETERS = 50e6
_LEAST_WORK = 2e15
"""Parameters times positions, over the run: about 650 batches of five clips for v2 large."""
_MOST_TRACES = 64
"""Of one kind of layer. Each run of a sweep in one process may bring its own shapes."""


def is_worth_compiling(model: UnitY, positions: int, batches: float) -> bool:
    """Say whether `batches` more batches, each of `positions`, should repay the compilation."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return parameters >= _FEWEST_PARAMETERS and parameters * positions * batches >= _LEAST_WORK


def compiled_forwards(model: UnitY) -> dict[nn.Module, Callable[..., Any]]:
    """Return an unbound `forward` for each repeated layer. It compiles at its first call."""
    # torch's cache on disk does not notice when the gradient of one of our operators changes.
    release = f"speech-finetune {version('speech-finetune')}"
    return {
        layer: forward
        for stack in _repeated(model)
        for forward in [_compiled(type(stack[0]).forward, release)]
        for layer in stack
    }


def _repeated(model: UnitY) -> list[nn.ModuleList]:
    return [stack for stack in model.stacks() if len(stack) > 1]


def _compiled(eager: Callable[..., Any], cache_tag: str) -> Callable[..., Any]:
    # Our shapes are aligned already, and Inductor would time each matrix product to find that out.
    compiled = torch.compile(eager, dynamic=False, options={"shape_padding": False})

    def forward(layer: nn.Module, seqs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # An evaluation's batches have many shapes.
            return eager(layer, seqs, *args, **kwargs)
        if not seqs.requires_grad and any(p.requires_grad for p in layer.parameters()):
            seqs = seqs.detach().requires_grad_()  # Under LoRA, as in the layers that follow.
        # DDP overlaps its work between the layers, and need not split them.
        with (
            torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=_MOST_TRACES),
            torch.compiler.config.patch(cache_key_tag=cache_tag),  # type: ignore[attr-defined]
        ):
            return compiled(layer, seqs, *args, **kwargs)

    return forward


@contextmanager
def compilation_progress(model: UnitY) -> Iterator[None]:
    """Show how far the first forward and backward pass has come, stack by stack."""
    stacks = _repeated(model)
    bar = progress_bar("Compiling", 2 * len(stacks), "part", brief=False)

    def advance(_: object = None) -> None:
        bar.update()
        bar.refresh()

    def after_stack(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        advance()
        if inputs[0].requires_grad:
            inputs[0].register_hook(advance)
        else:
            advance()

    with bar, ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack[-1].register_forward_hook(after_stack))
        yield
