"""Runs mixed collectives, eager and replayed, with random delays, and checks every result.

python benchmarks/soak.py --ranks 8          (or under torchrun, for several hosts)
"""

import argparse
import sys

import commkit
from commkit.cli.soak import FAULTS, soak
from commkit.cli.world import hardware, open_world
from commkit.selection.registry import labels

TOKENS, GRAPHS = (1, 1, 2, 3, 5, 8, 17, 64, 300), 6
PROVIDERS = ("ipc", "mnnvl", "triton_rsag", "shm")


def soak_all(collectives: int) -> dict[str, int]:
    names = set(commkit.available_backends()).intersection(PROVIDERS)
    named = [label for label in labels() if label.split(":")[0] in names and label != "ipc:direct"]
    return soak([None, *named], TOKENS, collectives, GRAPHS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--collectives", type=int, default=1_000_000)
    args = parser.parse_args()
    with open_world(args.ranks) as world:
        machine, worst = world.run(hardware), world.run(soak_all, args.collectives)
    if world.speaks:
        print(f"{machine}: " + ", ".join(f"{value} {name}" for name, value in worst.items()))
    return int(any(worst[name] > 0 for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
