"""The first code that an agent runs, before it has imported the rest of the package."""

import sys
import tempfile
from importlib import import_module
from typing import Any

from ddp_notebook import own_copy


def main(boot: dict[str, Any]) -> None:
    """Run the agent. A kept one on another host first switches to its own copy of the package."""
    boot["folder"] = boot["folder"] or tempfile.mkdtemp(prefix="ddp_notebook-")
    if boot["kept"] and boot["launcher"]:
        sys.path.insert(0, own_copy.make(boot["folder"]))
        for name in [name for name in sys.modules if name.partition(".")[0] == "ddp_notebook"]:
            del sys.modules[name]
    import_module("ddp_notebook.agent.agent").main(boot)
