"""Train with speech-finetune and with transformers in turn, and compare their speed and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
MODES = ("SPEECH_TO_TEXT", "TEXT_TO_SPEECH", "SPEECH_TO_SPEECH")


def run(script, *arguments):
    """Each in a new process, with one thread and this process's allocator settings."""
    threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, HERE / script, *arguments]
    done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} has failed:\n{done.stderr}")
    return json.loads(done.stdout or "null")


def resized(workload, width, clips):
    dims = workload["model"]
    grown = ("dim", "heads", "speech_ffn", "text_ffn", "t2u_ffn")
    dims |= {name: dims[name] * (width or dims["dim"]) // dims["dim"] for name in grown}
    return workload | {"clips": workload["clips"][:clips]}


def compare(file, mode, folder, repeats):
    rounds = []
    for number in range(repeats):
        print(f"{mode}: round {number + 1} of {repeats}", file=sys.stderr)
        flags = "--workload", file, "--mode", mode, "--order", "sorted"
        theirs = run("transformers_baseline.py", *flags)
        ours = run("ours.py", file, mode, folder)
        speed, later = theirs["audio_s_per_cpu_s"], ours["later_audio_s_per_cpu_s"]
        figures = {
            "speed_ratio": ours["audio_s_per_cpu_s"] / speed,
            "rss_ratio": ours["peak_rss_mib"] / theirs["peak_rss_mib"],
            **({"second_epoch_speed_ratio": later / speed} if later else {}),
        }
        for name in "audio_s_per_cpu_s", "peak_rss_mib", "steps":
            figures |= {name: ours[name], f"baseline_{name}": theirs[name]}
        rounds.append(figures)
    medians = {name: round(median(one[name] for one in rounds), 3) for name in rounds[0]}
    return {"mode": mode, **medians, "speed_ratios": [round(r["speed_ratio"], 3) for r in rounds]}


def table(result):
    lines = [f"{result['mode']:<24}{'ours':>8}{'transformers':>14}"]
    for name in "audio_s_per_cpu_s", "peak_rss_mib", "steps":
        lines.append(f"  {name:<22}{result[name]:>8g}{result[f'baseline_{name}']:>14g}")
    ratios = [name for name in result if name.endswith("_ratio")]
    return "\n".join(lines + [f"  {name} {result[name]:.2f}" for name in ratios])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", type=Path, default=HERE / "workload.json", metavar="FILE")
    parser.add_argument("--mode", type=str.upper, choices=MODES, help="default: all three")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each mode")
    parser.add_argument("--repeats", type=int, default=3, help="rounds, for the median")
    parser.add_argument("--width", type=int, help="scale the workload's model to this width")
    parser.add_argument("--clips", type=int, help="take only the workload's first clips")
    arguments = parser.parse_args()
    workload = resized(json.loads(arguments.workload.read_text()), arguments.width, arguments.clips)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "workload.json"
        file.write_text(json.dumps(workload))
        run("workload.py", file, folder)
        for mode in [arguments.mode] if arguments.mode else MODES:
            result = compare(file, mode, folder, arguments.repeats)
            print(json.dumps(result) if arguments.json else table(result), flush=True)


if __name__ == "__main__":
    main()
