"""Arguments that several commands take."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from commkit.group.bootstrap import Json

Row = dict[str, Json]  # of a table or a report that is written as JSON
DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
    **dict.fromkeys(("fp32", "float32"), torch.float32),
}


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def output_path(text: str) -> Path:
    """Checked before the work, so that no measurement is lost to a slip."""
    path = Path(text).expanduser()
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path


class _Flatten(argparse.Action):
    def __call__(self, parser: object, args: object, values: object, flag: object = None) -> None:
        assert isinstance(values, list)
        setattr(args, self.dest, [number for part in values for number in part])


def add_numbers(
    parser: argparse.ArgumentParser, flag: str, default: Sequence[int] | None, help: str
) -> None:
    """Takes `1 8 32` and `1,8,32` alike."""

    def numbers(text: str) -> list[int]:
        return [positive(part) for part in text.strip(", ").split(",")]

    parser.add_argument(
        flag, nargs="+", type=numbers, action=_Flatten, default=default, metavar="N", help=help
    )


def add_ranks(parser: argparse.ArgumentParser) -> None:
    help = "ranks to start (default: one a GPU, at least 2); under torchrun, its ranks are used"
    parser.add_argument("--ranks", type=positive, metavar="N", help=help)


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, type=str.lower, default="bf16")


def add_sweep(parser: argparse.ArgumentParser) -> None:
    add_ranks(parser)
    add_numbers(parser, "--tokens", None, "rows (default: 1 to 2048 on a GPU, 1 to 512 on the CPU)")
    parser.add_argument("--hidden", type=positive, default=7168, help="columns (default: 7168)")
    add_dtype(parser)
