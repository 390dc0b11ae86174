"""The Lightning module, in a plain Trainer."""

import json
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader

from speech_finetune import FinetuneError
from speech_finetune.checkpoint.store import load_model, open_model
from speech_finetune.data.batch import collate
from speech_finetune.data.check import check_rows
from speech_finetune.data.manifest import read_manifest
from speech_finetune.data.sampler import Draw
from speech_finetune.modes import Mode
from speech_finetune.training.config import OptimConfig
from speech_finetune.training.module import FinetuneModule
from speech_precision import MegatronMixedPrecision

from support import MANIFEST, REFERENCE, card, expected_tensors

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)


class Watcher(Callback):
    def __init__(self):
        self.losses, self.rates, self.norms, self.clipped_norms, self.gradients = [], [], [], [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = module.model.named_parameters()
        self.gradients.append({n: p.grad.norm().item() for n, p in named if p.grad is not None})

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.losses.append(outputs["loss"].item())
        self.rates.append(module.learning_rate)
        self.norms.append(module.grad_norm.item())

    def on_train_start(self, trainer, module):
        trainer.optimizers[0].register_step_post_hook(lambda *_: self.after_step(module))

    def after_step(self, module):
        gradients = [p.grad for p in module.parameters() if p.grad is not None]
        self.clipped_norms.append(torch.nn.utils.get_total_norm(gradients).item())


def on_clip_zero(version, mode=Mode.SPEECH_TO_TEXT):
    source = open_model(str(card(version)))
    source = replace(source, architecture=source.architecture.with_dropout(0.0))
    rows = read_manifest(MANIFEST, with_units=mode.trains_units)[:1]
    examples = check_rows(rows, source.architecture, source.vocabulary, mode).examples
    draw = Draw([0], update_tokens=examples[0].scored_tokens, seed=0)
    batch = collate(examples, [expected_tensors(version)["clip0.fbank"]], draw)
    module = FinetuneModule(load_model(source), mode, OptimConfig(lr=1e-3, warmup_steps=4))
    return module, batch


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def fit(module, batches, **arguments):
    watcher = Watcher()
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[watcher],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    trainer.fit(module, loader(batches))
    return trainer, watcher


@pytest.mark.parametrize(
    ("version", "mode"),
    [("v1", Mode.SPEECH_TO_TEXT), ("v1", Mode.SPEECH_TO_SPEECH), ("v2", Mode.SPEECH_TO_TEXT)],
)
def test_ten_updates_match_metas_trainer(version, mode):
    wanted = json.loads((REFERENCE / version / "training_one_clip.json").read_text())[mode.value]
    module, batch = on_clip_zero(version, mode)
    trainer, seen = fit(module, [batch] * 10)
    assert seen.losses == pytest.approx(wanted["losses"], abs=1e-4)
    assert seen.rates == pytest.approx(wanted["learning_rates"], rel=1e-6)
    assert seen.norms == pytest.approx(wanted["grad_norms"], rel=1e-4)

    theirs = wanted["first_step_grad_norm_by_parameter"]
    theirs["text_decoder_frontend.embed.weight"] = theirs.pop("text_encoder_frontend.embed.weight")
    # Attention ignores a key's bias, so its gradient is rounding noise, which `abs` admits.
    assert seen.gradients[0] == pytest.approx(theirs, rel=1e-4, abs=1e-6)

    trainer.validate(module, loader([batch]), verbose=False)
    after = sum(loss or 0 for loss in module.evaluation.means())
    assert after == pytest.approx(wanted["eval_loss_after"], abs=1e-4)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_gradients_are_clipped(precision):
    module, batch = on_clip_zero("v1")
    _, seen = fit(module, [batch] * 2, gradient_clip_val=0.5, precision=precision)
    assert seen.norms == pytest.approx([4.44, 4.44], rel=0.05)
    assert seen.clipped_norms == pytest.approx([0.5, 0.5], rel=1e-4)


def test_the_schedule_waits_while_the_scaler_skips_updates():
    module, batch = on_clip_zero("v1")
    # The first two scales overflow float16.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**48, backoff_factor=2.0**-20)
    plugin = MegatronMixedPrecision("16-mixed", scaler=scaler)
    _, seen = fit(module, [batch] * 5, plugins=[plugin], gradient_clip_val=1.0)
    assert seen.rates == pytest.approx([1e-9, 1e-9, 1e-9, 2.5e-4, 5e-4], rel=1e-4)
    assert seen.norms[2] == pytest.approx(4.44, rel=0.02), "the norm is that of unscaled gradients"


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_loss_that_is_not_finite_names_its_rows(value):
    module, batch = on_clip_zero("v1")
    broken = batch._replace(features=batch.features * value, lines=[17])
    with pytest.raises(FinetuneError, match="loss is nan at step 2, on line 17 "):
        fit(module, [batch, broken])
