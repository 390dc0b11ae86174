"""Install the whole set with pip in an empty environment, as the README says, and run the demo."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main():
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        install = ["pip", "install", "--quiet", "--no-compile", ROOT]
        for program, *arguments in install, ["speech-finetune", "demo"]:
            command = [Path(folder, "bin", program), *arguments]
            if status := subprocess.run(command, cwd=folder).returncode:
                sys.exit(status)


if __name__ == "__main__":
    main()
