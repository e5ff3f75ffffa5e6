"""How capture fails."""

from octavo.errors import OctavoError


class NotCapturable(OctavoError):
    """The model runs, but no single graph computes what it does."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"The model cannot be captured as one graph: {self.reason}. "
            "octavo.quantize and octavo.prepare can run it in PyTorch around its children."
        )


def summary(error: BaseException) -> str:
    """The first line of another library's error, to quote in a message."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line[:200]}"
