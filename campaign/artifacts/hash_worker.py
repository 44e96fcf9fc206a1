"""Hashes parts of files on a node, for its agent: `[[path, start, length], ...]` in, their hashes out.

Running jobs start it by this name, so it stays here.
"""

import json
import os
import sys

from campaign.artifacts.checksums import LOCAL_HASHER, FilePart


def main() -> None:
    os.nice(10)  # the node may be training
    parts = [FilePart(*part) for part in json.load(sys.stdin)]
    for part in parts:
        if os.stat(part.path).st_size < part.start + part.length:
            sys.exit(f"this node sees only a part of {part.path}")
    json.dump(LOCAL_HASHER.hash_parts(parts), sys.stdout)


if __name__ == "__main__":
    main()
