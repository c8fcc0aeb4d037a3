"""Finds what has changed in the notebook that the ranks should follow."""

import sys

from ddp_notebook._compat import ipython
from ddp_notebook.cluster.environment_changes import EnvironmentChanges
from ddp_notebook.cluster.project_files import ProjectFiles
from ddp_notebook.config.environment import cwd_and_path
from ddp_notebook.records.jobs import Autoreload, CatchUp
from ddp_notebook.records.launch import Settings
from ddp_notebook.views.frontend import any_shell

_NOTHING = CatchUp()


class NotebookChanges:
    """A record of the folder, `sys.path`, environment and modules that the coordinator was told."""

    def __init__(self, settings: Settings) -> None:
        self._remote = bool(settings.launcher)
        self.environment, self._files = EnvironmentChanges(settings), ProjectFiles()
        self._cwd, self._path = cwd_and_path(remote=self._remote)
        self._autoreload, self._times = Autoreload(), dict[str, float]()
        self._told_autoreload: Autoreload | None = self._autoreload

    @property
    def at_start(self) -> CatchUp:
        return CatchUp(self._cwd, self._path)

    def tell_again(self) -> None:
        """Have the next `look` include what a new coordinator does not know."""
        self._told_autoreload = None
        self.environment.forget_sent()
        self._files.forget_sent()

    def look(self, code: str = "") -> CatchUp | None:
        """What has changed since the last look, before this code runs. It prints any notes."""
        self._autoreload = ipython.autoreload_of(any_shell(), self._times, self._autoreload)
        if self._remote:
            self._files.scan(code)
        for note in self.environment.notes():
            print(note, file=sys.stderr)
        cwd, path = cwd_and_path(remote=self._remote)
        changes = CatchUp(
            cwd=None if cwd == self._cwd else cwd,
            path=tuple(entry for entry in path if entry not in self._path),
            env=self.environment.unsent(),
            sources=self._files.unsent(),
            autoreload=None if self._autoreload == self._told_autoreload else self._autoreload,
        )
        self._cwd, self._path, self._told_autoreload = cwd, path, self._autoreload
        return None if changes == _NOTHING else changes
