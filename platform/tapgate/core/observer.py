from collections.abc import Mapping


class Observer:
    """Hears what happens during a run. This base ignores it all."""

    def info(self, message: str) -> None:
        pass

    def warning(self, message: str) -> None:
        pass

    def progress(self, read: Mapping[str, int]) -> None:
        """Records read so far, by stream. Called a few times a second at most."""
