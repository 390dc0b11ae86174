"""A model, its data and a Trainer, shared by the tests of speech-telemetry."""

import json
import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from speech_telemetry import OneLoggerCallback

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "use_distributed_sampler": False,
    "num_sanity_val_steps": 0,
}
SIZES = [3, 1, 4, 1, 5, 9, 2]


def clips(size):
    """The first lasts 0.1 s and the others 0.05 s. Each has three tokens."""
    return {
        "audio": torch.ones(size, 1600),
        "audio_lens": torch.tensor([1600] + [800] * (size - 1)),
        "tokens": torch.ones(size, 5).long(),
        "token_lens": torch.full([size], 3),
    }


def seconds_in(sizes):
    return sum(0.05 * (size + 1) for size in sizes)


def nothing():
    pass


def loader(sizes=SIZES, while_loading=nothing):
    def load(size):
        while_loading()
        return clips(size)

    return DataLoader(sizes, batch_size=None, collate_fn=load)


class Model(LightningModule):
    def __init__(self, while_training=nothing, while_evaluating=nothing, while_saving=nothing):
        super().__init__()
        self.layer = torch.nn.Linear(1600, 1)
        self.register_buffer("shared", torch.zeros(1))  # DDP waits for it in each forward pass.
        self.while_training, self.while_evaluating = while_training, while_evaluating
        self.while_saving = while_saving

    def training_step(self, batch):
        self.while_training()
        return self.layer(batch["audio"]).mean()

    def validation_step(self, batch):
        self.while_evaluating()

    def test_step(self, batch):
        self.while_evaluating()

    def on_save_checkpoint(self, checkpoint):
        self.while_saving()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def trainer_for(telemetry, *others, **settings):
    """`telemetry` is the callback, or its folder."""
    is_ready = isinstance(telemetry, OneLoggerCallback)
    callback = telemetry if is_ready else OneLoggerCallback(output_dir=telemetry)
    return Trainer(**QUIET | settings, callbacks=[callback, *others])


def fit(telemetry, *others, model=None, data=None, validation=None, ckpt_path=None, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = trainer_for(telemetry, *others, **settings)
        data = loader() if data is None else data
        trainer.fit(model or Model(), data, validation, ckpt_path=ckpt_path)
    return trainer


def records(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]


def events(folder, name):
    found = (one["event"] for one in records(folder) if "event" in one)
    return [event["attributes"] for event in found if event["name"] == name]


def spans(folder, name):
    """Those that have ended."""
    ended = (one for one in records(folder) if one["type"] in ("stop", "complete"))
    return [one["attributes"] for one in ended if one["name"] == name]
