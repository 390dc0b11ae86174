"""The files that `prepare` writes, and what it must leave alone."""

import os
from pathlib import Path

from speech_finetune.errors import FinetuneError
from speech_finetune.files import require_writable
from speech_finetune.preparing.fitted import CONFIG


class Output:
    def __init__(self, path: Path, data: Path, *, overwrite: bool) -> None:
        if path.exists() and path.samefile(data):
            raise FinetuneError(
                f"{path} is the input, which is never changed. Choose another --out."
            )
        if path.suffix.lower() not in (".jsonl", ".json") or path.is_dir():
            raise FinetuneError(f"--out is {path}. Name a file that ends in .jsonl.")
        if path.exists() and not overwrite:
            raise FinetuneError(f"{path} exists. Choose another --out, or add --overwrite.")
        require_writable(path)
        self.folder, self.journal = (
            path.with_suffix(".units"),
            path.with_name(f"{path.name}.progress"),
        )
        # An interrupted command may have got as far as the folder.
        self._may_replace = overwrite or self.journal.exists()

    def require_free_folder(self) -> None:
        if os.path.lexists(self.folder) and not (
            self._may_replace and (self.folder / CONFIG).exists()
        ):
            raise FinetuneError(
                f"{self.folder} exists, and would be replaced. Choose another --out."
            )
