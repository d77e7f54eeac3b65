#!/usr/bin/env python3
"""Take the modelled figures of the manual, each with its command and CPU time."""

import resource

import common

AGED = "--zones 120 --zone-size 32MiB --chunk-size 8MiB --fill-percent 80 --rw churn,churn"
ONE_CHUNK = "model --chunks 1 --jobs 1"
LONG = "--rw write --buffered --jobs 102 --chunks 8000"
WIDE_REBUILD = "rebuild --drives 48 --zones 120 --zone-size 16MiB --fill-percent 80"

WIDE = "--data 20 --parity 4"
DEGRADED = "--rw read --chunk-size 4MiB --jobs 512 --chunks 8000 --drives-gone 2"
FILLED = "--drives 102 --zones 40 --zone-size 16MiB --fill-percent 80"
OBJECTS = {
    "512k": "--chunk-size 512KiB --jobs 2048 --chunks 100000",
    "4m": "--chunk-size 4MiB --jobs 512 --chunks 16000",
    "16m": "--chunk-size 16MiB --jobs 256 --chunks 5000",
    "64m": "--chunk-size 64MiB --jobs 102 --chunks 2000",
}

# Each row of writes is long enough to hold a checkpoint: 10 GB for every 8 drives.
CASES = {
    **{name: f"model --drives 102 {load}" for name, load in OBJECTS.items()},
    **{f"{name}-wide": f"model --drives 102 {WIDE} {load}" for name, load in OBJECTS.items()},
    "102-two-gone": f"model --drives 102 {DEGRADED}",
    "102-two-gone-wide": f"model --drives 102 {WIDE} {DEGRADED}",
    "convert": f"convert {FILLED}",
    "rest": "rest --drives 24 --data 12 --parity 4 --zones 60 --zone-size 4MiB --fill-percent 80 --hours 1500",
    "rebuild-wide": f"rebuild --zone-size 64MiB --drives 102 {WIDE} --lost-zones 50",
    "aged-48-wide": f"model --drives 48 --data 12 --parity 4 {AGED} --jobs 192 --ops 9000",
    "aged-8": f"model --drives 8 {AGED} --jobs 32 --ops 1500",
    "aged-48": f"model --drives 48 {AGED} --jobs 192 --ops 9000",
    "rebuild-48": WIDE_REBUILD,
    "aged-rebuild-48": f"{WIDE_REBUILD} --overwrite-percent 100",
    "buffered": "model --rw write --buffered --jobs 1,8,102 --chunks 200",
    "durable": "model --rw write --jobs 16,102 --chunks 200",
    "finish-pads": "model --rw write --jobs 16,102 --chunks 200 --finish-pads",
    "allocators": "model --allocator fill,spread --buffered --jobs 32 --chunks 1000",
    "small-reads": "model --rw randread --chunks 100",
    "small-writes": f"{ONE_CHUNK} --ops 10000 --rw write,read,{'randwrite,' * 11}read --pause 15m",
    "102-buffered": "model --drives 102 --buffered --jobs 102 --chunks 2000",
    "102-long": f"model --drives 102 {LONG}",
    "102-shelves": f"model --drives 102 --shelves 6 {LONG}",
    "60-long": f"model --drives 60 {LONG}",
    "healthy": "model --rw write,read --jobs 32 --chunks 200",
    "slow-writers": "model --rw read --jobs 32 --chunks 200 --writer-rate 10MB",
    "two-gone": "model --rw read --jobs 32 --chunks 200 --drives-gone 2",
    "slow-writes": "model --rw write --jobs 32 --chunks 3000 --slow-drive 10",
    "slow-reads": "model --rw read --jobs 32 --chunks 200 --slow-drive 10",
    "slow-small-reads": "model --rw randread --chunks 100 --slow-drive 10",
    "rebuild-8": "rebuild --zone-size 64MiB",
    "rebuild-102": "rebuild --zone-size 64MiB --drives 102",
    "restart": "restart",
}


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", action="store_true", help="print every field")
    args = parser.parse_args()
    for name in args.only:
        print(f"# {name}: chunkserver bench {CASES[name]}", flush=True)
        before = children_cpu_seconds()
        flags = CASES[name].split() + ["--json"] * args.json
        print(common.output_of(args.binary, "bench", *flags), end="")
        print(f"# {children_cpu_seconds() - before:.0f} s of CPU\n", flush=True)


if __name__ == "__main__":
    main()
