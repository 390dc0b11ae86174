"""`speech-oomptimizer bins`."""

import argparse
import json
import sys
from array import array
from itertools import chain, islice

from speech_oomptimizer.data.bins import estimate_bins
from speech_oomptimizer.data.manifest import read_lengths, sentencepiece_counter
from speech_oomptimizer.errors import OomptimizerError, require_positive, require_whole


def run(arguments: argparse.Namespace) -> None:
    is_2d = arguments.sub_buckets is not None or arguments.tokenizer or arguments.output_field
    sub_buckets = 2 if arguments.sub_buckets is None else arguments.sub_buckets
    require_whole("--buckets", arguments.buckets)
    require_whole("--sub-buckets", sub_buckets)
    require_positive("--token-outlier-threshold", arguments.token_outlier_threshold)
    field = (arguments.output_field or "text") if is_2d else None
    count = sentencepiece_counter(arguments.tokenizer) if arguments.tokenizer else len

    rows = chain.from_iterable(read_lengths(path, field, count) for path in arguments.manifests)
    durations, outputs, left_out = array("d"), array("d"), 0
    for duration, output in islice(rows, n if (n := arguments.num_examples) > 0 else None):
        if arguments.min_duration <= duration <= arguments.max_duration:
            durations.append(duration)
            outputs.append(output)
        else:
            left_out += 1
    if not durations:
        problem = "no row lies between the two durations" if left_out else "there are no rows"
        raise OomptimizerError(
            f"{', '.join(map(str, arguments.manifests))}: {problem}. Check the file and the flags."
        )
    bins = estimate_bins(
        durations,
        outputs if is_2d else None,
        buckets=arguments.buckets,
        sub_buckets=sub_buckets,
        outlier_threshold=arguments.token_outlier_threshold,
    )

    text = json.dumps(bins, separators=(",", ":"))
    if arguments.json:
        counts = {"examples": len(durations), "left_out": left_out}
        print(json.dumps({"bucket_duration_bins": bins, **counts}))
    elif arguments.quiet:
        print(text)
    else:
        print(f"{len(durations)} examples; {left_out} more are too short or too long.")
        print(f"\tnum_buckets={len(bins)}\n\tbucket_duration_bins={text}")
    if field == "text" and not arguments.tokenizer and not arguments.quiet:
        print("The outputs count characters. For tokens, give --tokenizer.", file=sys.stderr)
