"""What the plug-ins share."""

import os

import torch
from torch.distributed import ProcessGroup

from commkit import all_reduce


def adopt(group: ProcessGroup, device: torch.device) -> None:
    """Sets the group up before the engine measures free memory and sizes its KV cache."""
    # An engine that only replays graphs makes no call that could raise.
    os.environ["COMMKIT_ON_TIMEOUT"] = "abort"
    all_reduce(torch.zeros(8, dtype=torch.bfloat16, device=device), group)
