"""The command line."""

import argparse
import subprocess
import sys
from pathlib import Path

from . import chart, disk, launch, report, results
from .parts import PARTS, SECTIONS, select

CHART = launch.CHECKOUT / "docs" / "benchmark.svg"


def parse_arguments() -> argparse.Namespace:
    sections = (f"  {name}: {' '.join(parts)}" for name, parts in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure RewindFS against the bare disk, bindfs and fuse-overlayfs.",
        epilog="sections and their parts:\n"
        + "\n".join(sections)
        + "\n\nA missed target is reported. Only a part that fails makes the exit code 1.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="or part (default: all)")
    add("--bin", type=Path, metavar="DIR", help="use these binaries; build nothing")
    add("--rounds", type=int, metavar="N", help="default: 3, or 1 with --quick")
    add("--quick", action="store_true", help="tiny sizes, to test the benchmark")
    add("--chart", action="store_true", help="draw docs/benchmark.svg")
    add("--report", action="store_true", help="only print the saved results")
    add(
        "--results",
        type=Path,
        metavar="FILE",
        help="merge into this file (default: target/bench/full.json or quick.json)",
    )
    add(
        "--scratch",
        type=Path,
        metavar="DIR",
        default=Path("/var/tmp"),
        help="a directory on the disk to measure, with 24 GB free (default: /var/tmp)",
    )
    add(
        "--disk",
        choices=disk.CHOICES,
        default="auto",
        help="work on that disk itself, or on a new ext4 image there (default: an "
        "image only if each unlink on the disk waits for a discard)",
    )
    args = parser.parse_args()
    for name in args.sections:
        if name not in SECTIONS and name not in PARTS:
            parser.error(f"there is no section or part {name!r}; --help lists them")
    if args.rounds is None:
        args.rounds = 1 if args.quick else 3
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.results is None:
        args.results = launch.OUTPUT / ("quick.json" if args.quick else "full.json")
    return args


def main() -> int:
    args = parse_arguments()
    saved = results.load(args.results)
    wanted = select(args.sections)
    failed = []
    if not args.report:
        fresh = launch.run(
            wanted, args.bin, args.scratch, args.disk, args.rounds, args.quick
        )
        failed = [name for name in wanted if name not in fresh]
        saved = results.load(args.results) | fresh
        results.save(args.results, saved)
        print(f"Results are in {args.results}", file=sys.stderr)
    shown = [name for name in wanted if name in saved and name not in failed]
    if shown:
        print(report.render({name: saved[name] for name in shown}))
    elif args.report:
        sys.exit(f"bench: {args.results} holds no such results")
    if args.chart:
        if "steps" not in saved:
            sys.exit("bench: the chart needs the results of `steps`")
        CHART.parent.mkdir(exist_ok=True)
        CHART.write_text(chart.draw(saved["steps"].samples))
    if failed:
        print(f"bench: these parts failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
