"""Ranks that have replaced dead ones, and still lack the user's variables."""

from collections.abc import Collection

from ddp_notebook.coordinator.recovery import sync_notes
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.records import requests
from ddp_notebook.records.verdicts import Unsynced
from ddp_notebook.views.words import ranks_text


class Replacements:
    """The new ranks: `empty` ones lack the training state, and `incomplete` ones any variable."""

    def __init__(self, rpc: RpcClient) -> None:
        self._rpc = rpc
        self.empty: set[int] = set()
        self.incomplete: set[int] = set()
        self.ever: set[int] = set()  # synced since or not
        self.unsynced: Unsynced | None = None  # what a NameError on a new rank may be about

    def add(self, ranks: Collection[int]) -> None:
        self.ever.update(ranks)
        self.empty.update(ranks)
        self.incomplete.update(ranks)

    def filled(self, uncopied: Collection[str] = ()) -> None:
        """Note that the new ranks now have every variable, except the `uncopied` ones."""
        self.unsynced = Unsynced(frozenset(self.incomplete), frozenset(uncopied), None)
        self.empty, self.incomplete = set(), set()

    def reminder(self) -> list[str]:
        """The note for `%ddp status` while some rank lacks variables, or no note."""
        if not (self.incomplete and self.unsynced and self.unsynced.source is not None):
            return []
        return [
            f"A new process replaced {ranks_text(self.incomplete)}. To send your variables there, "
            f"run: %ddp sync --from {self.unsynced.source}"
        ]

    def advice(self, new: Collection[int]) -> list[str]:
        """The notes that say these ranks were started, with the `%ddp sync` line to run."""
        rpc, started = self._rpc, f"Started a new process for {ranks_text(new)}."
        choices = (set(rpc.ranks) - set(each) for each in (self.incomplete, self.empty, new))
        if (survivors := next(filter(None, choices), None)) is None:
            self.filled()
            return [f"{started} No rank survived, so run your cells again."]
        # Only a member of a subgroup has its models, and the variable that holds it.
        shared = rpc.call_main(survivors, requests.groups_shared_with(set(new))).results()
        source = max(sorted(survivors), key=shared.__getitem__)
        lacking = frozenset(rpc.call_main([source], requests.names()).results()[source])
        self.unsynced = Unsynced(frozenset(self.incomplete), lacking, source)
        line = (
            f"{started} To send your variables there, and go on from rank {source}'s step, run:\n"
            f"    %ddp sync --from {source}"
        )
        local = rpc.call_main([source], requests.error_locals()).results()[source].values()
        return [line, sync_notes.about_to_be_lost(local, source)] if local else [line]
