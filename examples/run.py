"""Run a notebook headless, and print each cell's text as it ends: python run.py NOTEBOOK."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def print_outputs(cell: nbformat.NotebookNode, **_: object) -> None:
    for output in cell.outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain")
        if text := text or "\n".join(output.get("traceback", [])):
            print(text.rstrip(), end="\n\n", flush=True)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, on_cell_executed=print_outputs).execute(cwd=path.parent)
