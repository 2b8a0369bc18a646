"""What a group can own."""


class Resource:
    """Something that a group owns until shutdown. Closing never waits for an absent peer."""

    def device_bytes(self) -> int:
        return 0

    def suspend(self) -> None:
        pass

    def resume(self) -> None:
        pass

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        """The process is ending: threads must stop, and the driver frees the rest."""
