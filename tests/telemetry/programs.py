"""What test_processes.py runs: `programs.py NAME FOLDER`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from speech_telemetry import OneLoggerCallback

from watched import SIZES, Model, loader, trainer_for


def two_ranks(folder):
    """Rank 1 has one more clip in each batch, and a slow loader."""
    model, saver = Model(), ModelCheckpoint(folder, every_n_train_steps=2)
    model.cfg = {"train_ds": {"batch_size": 4}}
    settings = {"accumulate_grad_batches": 3, "log_every_n_steps": 2, "max_epochs": 2}
    trainer = trainer_for(folder, saver, devices=2, enable_checkpointing=True, **settings)
    model.train_dataloader = lambda: loader(
        [size + trainer.global_rank for size in SIZES], lambda: time.sleep(trainer.global_rank / 20)
    )
    trainer.fit(model, val_dataloaders=loader())
    trainer.validate(model, loader(), verbose=False)


def faulty_ranks(folder):
    """Rank 0 cannot write, and rank 1 cannot count. Then both fail, and then all is well."""
    broken = OneLoggerCallback(
        os.devnull, count_batch=(lambda _: 0) if os.environ["RANK"] == "1" else None
    )
    trainer_for(broken, devices=2, log_every_n_steps=1).fit(Model(), loader())

    def fail(trainer, *_):
        if trainer.global_step == 5:
            raise LookupError

    failing = LambdaCallback(on_train_batch_end=fail)
    try:
        trainer_for(folder, failing, devices=2, log_every_n_steps=2).fit(Model(), loader())
    except LookupError:
        trainer_for(folder, devices=2).fit(Model(), loader())
    groups = torch.distributed.get_pg_count()
    assert groups == 2, f"Three runs must share one group beside the default, but made {groups}."


def killed(folder):
    def kill(trainer, *_):
        if trainer.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    killer = LambdaCallback(on_train_batch_end=kill)
    trainer_for(folder, killer).fit(Model(), loader())


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
