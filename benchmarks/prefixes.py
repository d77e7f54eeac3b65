#!/usr/bin/env python3
"""Measure the server's CPU time for listing by a delimiter and for deleting a prefix."""

import common

LISTINGS = 2000


def fill(server: common.Server, keys: int) -> None:
    """Put tiny chunks under the ten prefixes bench/0/ to bench/9/."""
    load = ["--rw", "write", "--buffered", "--chunk-size", 1, "--jobs", 64]
    for name in range(10):
        server.bench(*load, "--chunks", keys // 10, "--keep", name)


def cpu_micros(server: common.Server, times: int, *command: object) -> float:
    before = common.cpu_seconds(server.pid)
    for _ in range(times):
        common.output_of(server.binary, *command, "--server", server.url)
    return (common.cpu_seconds(server.pid) - before) * 1e6 / times


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--dir", default="/dev/shm", help="where to make the drives")
    args = parser.parse_args()
    rows = []
    for keys in [10_000, 1_000_000]:
        with (
            common.fresh_drives(args.binary, args.dir) as drives,
            common.serving(args.binary, drives) as server,
        ):
            fill(server, keys)
            listing = cpu_micros(server, LISTINGS, "ls", "bench/", "--delimiter", "/")
            deletion = cpu_micros(server, 1, "rm", "--prefix", "bench/") / keys
            if server.status()["chunks"] != 0:
                raise SystemExit("the prefix was not deleted")
            rows.append([f"{keys:,}", f"{listing:.0f}", f"{deletion:.1f}"])
    titles = ["Keys", "µs for a connection that lists 10 prefixes", "µs to delete a key"]
    print(common.table(titles, rows))


if __name__ == "__main__":
    main()
