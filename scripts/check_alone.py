"""Install each library by itself in an empty environment, and run its tests there."""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
LIBRARIES = [name for name in PACKAGES if name != "finetune"]
NEWER_THAN_FAIRSEQ2_ALLOWS = "2.13.0"


def check(library, torch_version, requirements):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = [Path(folder, "bin", "python"), "-m"]
        install = [*python, "pip", "install", "--quiet", f"torch=={torch_version}"]
        subprocess.run([*install, ROOT / "packages" / library], check=True)

        listing = subprocess.check_output([*python, "pip", "list", "--format=json"])
        installed = {one["name"].lower().replace("_", "-") for one in json.loads(listing)}
        siblings = {f"speech-{name}" for name in PACKAGES if name != library}
        if strays := installed & {"fairseq2", "fairseq2n", *siblings}:
            sys.exit(
                f"speech-{library} brings {', '.join(sorted(strays))}. Remove that dependency."
            )

        subprocess.run([*install, "pytest", "hypothesis", *requirements], check=True)
        subprocess.run([*python, "pytest", "-q", f"tests/{library}"], cwd=ROOT, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"default: {' '.join(LIBRARIES)}")
    parser.add_argument("--torch", default=NEWER_THAN_FAIRSEQ2_ALLOWS, metavar="VERSION")
    parser.add_argument("--with", dest="more", nargs="+", default=[], metavar="REQUIREMENT")
    arguments = parser.parse_args()
    if unknown := set(arguments.libraries) - set(LIBRARIES):
        parser.error(f"there is no library {min(unknown)}. Use {', '.join(LIBRARIES)}.")
    for library in arguments.libraries or LIBRARIES:
        print(f"speech-{library}, alone on torch {arguments.torch}", flush=True)
        try:
            check(library, arguments.torch, arguments.more)
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)


if __name__ == "__main__":
    main()
