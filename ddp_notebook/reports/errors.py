"""`RankError`."""


class RankError(Exception):
    """A cell failed on some ranks. `kind` says how, and `culprits` which."""

    def __init__(self, kind: str, culprits: list[int], text: str) -> None:
        super().__init__(text)
        self.kind = kind
        self.culprits = culprits

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mRankError\x1b[0m: {self}"]
