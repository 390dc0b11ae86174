"""Install each library by itself, in an environment with only torch, and run its tests there."""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
LIBRARIES = [name for name in PACKAGES if name != "finetune"]
NEWER_THAN_FAIRSEQ2_ALLOWS = "2.13.0"


class Environment:
    """With a `base`, it also sees that one's packages, which saves installing torch again."""

    def __init__(self, folder, torch_version, base=None):
        venv.create(folder, with_pip=base is None)
        self._python, self._torch = folder / "bin" / "python", f"torch=={torch_version}"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        if base:
            (self.packages / "base.pth").write_text(f"{base.packages}\n")

    def install(self, *requirements):
        pip = [self._python, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, self._torch, *requirements], check=True)

    def installed(self):
        listing = subprocess.check_output([self._python, "-m", "pip", "list", "--format=json"])
        return {one["name"].lower().replace("_", "-") for one in json.loads(listing)}

    def test(self, *paths, full):
        options = ["-q", "--numprocesses=2", "--dist=loadfile", "-m", "" if full else "not slow"]
        subprocess.run([self._python, "-m", "pytest", *options, *paths], cwd=ROOT, check=True)


def check(library, environment, arguments):
    environment.install(ROOT / "packages" / library)
    siblings = {f"speech-{name}" for name in PACKAGES if name != library}
    if strays := environment.installed() & {"fairseq2", "fairseq2n", *siblings}:
        sys.exit(f"speech-{library} brings {', '.join(sorted(strays))}. Remove that dependency.")
    environment.install("pytest", "pytest-xdist", "hypothesis", *arguments.more)
    environment.test(f"tests/{library}", full=arguments.full)
    if library == "precision" and arguments.automodel:
        print("speech-precision, beside nemo-automodel", flush=True)
        environment.install(f"nemo-automodel=={arguments.automodel}")
        environment.test("tests/precision", full=arguments.full)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"default: {' '.join(LIBRARIES)}")
    parser.add_argument("--torch", default=NEWER_THAN_FAIRSEQ2_ALLOWS, metavar="VERSION")
    parser.add_argument("--with", dest="more", nargs="+", default=[], metavar="REQUIREMENT")
    parser.add_argument("--automodel", metavar="VERSION", help="also test precision beside it")
    parser.add_argument("--full", action="store_true", help="with the slow tests")
    arguments = parser.parse_args()
    if unknown := set(arguments.libraries) - set(LIBRARIES):
        parser.error(f"there is no library {min(unknown)}. Use {', '.join(LIBRARIES)}.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            base = Environment(Path(folder, "torch"), arguments.torch)
            base.install()
            for library in arguments.libraries or LIBRARIES:
                print(f"speech-{library}, alone on torch {arguments.torch}", flush=True)
                check(library, Environment(Path(folder, library), arguments.torch, base), arguments)
        except subprocess.CalledProcessError as error:
            sys.exit(error.returncode)


if __name__ == "__main__":
    main()
