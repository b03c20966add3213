"""Measure what bundles do on drives that they have not seen, with semint's own commands and defaults.

    python examples/drives/measure.py drives runs/drives

`drives` is what prepare.py wrote. One bundle learns from the first drive alone, and is followed online on the
others. Then each forward drive is left out in turn, and a bundle learns from the other three. Finished runs and
bundles are kept, so the script can be stopped and started again.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

FORWARD = ("first", "second", "third", "fourth")
DELAY = 20  # frames: one second


def semint(*arguments):
    return subprocess.check_output([sys.executable, "-m", "semint.cli", *map(str, arguments)], text=True)


def bundle_from(folders, out, settings):
    if not (out / "bundle").exists():
        semint("train", *folders, "--factor", "steering", "--out", out / "run", *settings)
        print(semint("export", out / "run", "--out", out / "bundle", "--precision", "int8"), file=sys.stderr)
    return out / "bundle"


def evaluate(bundle, folders, *options):
    data = [part for folder in folders for part in ("--data", folder)]
    return json.loads(semint("evaluate", bundle, *data, "--precision", "int8", "--json", *options))


def online(drives, out, settings):
    bundle = bundle_from([drives / FORWARD[0]], out / "alone", settings)
    later = [drives / name for name in (*FORWARD[1:], "reversed")]
    dense, sparse = (
        evaluate(bundle, later, "--online", "--delay", DELAY, "--label-every", every)["online"]["replays"]
        for every in (1, 20)
    )
    print("| Drive | Missed | Width | Online: missed | Width | One label in 20: missed | Width |")
    for pair in zip(dense, sparse, strict=True):
        bundle_width = pair[0]["bundle_width"]
        cells = [pair[0]["recording"], f"{pair[0]['bundle_risk']:.3f}", f"{bundle_width:.2f}"]
        for replay in pair:
            width = replay["width"] or float("inf")
            cells += [f"{replay['risk']:.3f}", f"{width / bundle_width - 1:+.1%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def leave_out(name, drives, out, settings):
    others = [drives / other for other in FORWARD if other != name]
    found = evaluate(bundle_from(others, out / f"without-{name}", settings), [drives / name])
    print(
        f"Left out {name}: risk {found['risk']:.3f} +- {found['error']:.3f}, "
        f"width {found['widths']['steering']['served']:.2f}, {found['flagged']:.1%} flagged",
        flush=True,
    )


def main(drives, out, only, changes):
    settings = [part for change in changes for part in ("--set", change)]
    for name in only:
        if name == "online":
            online(drives, out, settings)
        else:
            leave_out(name, drives, out, settings)


if __name__ == "__main__":
    parts = ("online", *FORWARD)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("drives", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the runs and bundles")
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=parts, help="online, or drives to leave out"
    )
    parser.add_argument("--set", dest="changes", action="append", default=[], help="passed on to train")
    main(**vars(parser.parse_args()))
