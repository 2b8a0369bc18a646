"""Start ranks, and check any provider against the reference."""

from commkit.testing.conformance import check_backend
from commkit.testing.ranks import RankError, Ranks

__all__ = ["RankError", "Ranks", "check_backend"]
