"""Small models and a quiet Trainer, shared by the tests of speech-precision."""

import warnings

import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from speech_precision import make_optimizer, resolve_trainer_cfg

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
}

PRECISIONS = {
    # The trainer's settings, then the dtype of the weights and that of a layer's output.
    "32-true": ({"precision": "32-true"}, torch.float32, torch.float32),
    "bf16-true": ({"precision": "bf16-true"}, torch.bfloat16, torch.bfloat16),
    "fp16-true": ({"precision": "fp16-true"}, torch.float16, torch.float16),
    "16-true": ({"precision": "16-true"}, torch.float16, torch.float16),
    "bf16-flash": ({"precision": "bf16-flash"}, torch.bfloat16, torch.bfloat16),
    "fp16-flash": ({"precision": "fp16-flash"}, torch.float16, torch.float16),
    "bf16-automodel": ({"precision": "bf16-automodel"}, torch.bfloat16, torch.bfloat16),
    "fp16-automodel": ({"precision": "fp16-automodel"}, torch.float16, torch.float16),
    "bf16-mixed": ({"precision": "bf16-mixed"}, torch.float32, torch.bfloat16),
    "megatron bf16": ({"precision": "bf16", "hysteresis": 2}, torch.float32, torch.bfloat16),
    "megatron 16": ({"precision": 16, "native_amp_init_scale": 1024}, torch.float32, torch.float16),
    "O2 bf16": ({"precision": "bf16", "megatron_amp_O2": True}, torch.bfloat16, torch.bfloat16),
    "O2 16": (
        {"precision": "16", "megatron_amp_O2": True, "native_amp_init_scale": 1024},
        torch.float16,
        torch.float16,
    ),
}


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32), persistent=False)

    def forward(self, audio):
        return torch.stft(audio, 32, window=self.window, return_complex=True).abs().log1p()


class Listener(LightningModule):
    """A front end, BatchNorm and tied weights: what makes a speech model awkward to cast."""

    def __init__(self, seed=0, optimizer=None):
        super().__init__()
        torch.manual_seed(seed)
        self.spectrum = Spectrum()
        self.conv = nn.Conv1d(17, 8, 3, bias=False)
        self.norm = nn.BatchNorm1d(8)
        self.table = nn.Embedding(4, 8)
        self.head = nn.Linear(8, 4)
        self.head.weight = self.table.weight
        self.optimizer = optimizer or (lambda parameters: make_optimizer(parameters, lr=1e-2))
        self.losses, self.audio, self.output_dtypes = [], [], set()

    def training_step(self, batch):
        self.audio.append(batch["audio"].cpu())
        hidden = self.norm(self.conv(self.spectrum(batch["audio"]).to(self.dtype))).relu().mean(-1)
        logits = self.head(hidden * batch["gain"])
        self.output_dtypes.add(logits.dtype)
        loss = nn.functional.cross_entropy(logits.float(), batch["label"])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def tones(seed=0):
    """Four pitches in noise."""
    label = torch.arange(8) % 4
    noise = torch.randn(8, 128, generator=torch.Generator().manual_seed(seed))
    audio = torch.sin((label[:, None] + 1) * 0.6 * torch.arange(128)) + 0.1 * noise
    return {"audio": audio, "gain": torch.ones(8, 1), "label": label}


class Slope(LightningModule):
    """Its gradient is `slope` everywhere, so each update is known."""

    def __init__(self, optimizer, slope=1.0, start=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), start))
        self.optimizer, self.slope = optimizer, slope
        self.seen_gradients = []

    def training_step(self, batch):
        return (self.weight * batch).float().sum() * self.slope

    def on_before_optimizer_step(self, optimizer):
        self.seen_gradients.append(self.weight.grad[0].item())

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def ones(count):
    return [torch.ones(4)] * count


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def trainer_for(**settings):
    return Trainer(**resolve_trainer_cfg(QUIET | settings))


def fit(module, batches, ckpt_path=None, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        trainer = trainer_for(**settings)
        trainer.fit(module, loader(batches), ckpt_path=ckpt_path)
    return trainer


def assert_identical(actual, wanted):
    torch.testing.assert_close(actual, wanted, atol=0, rtol=0)
