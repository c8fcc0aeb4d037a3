"""Run a notebook headless, and print each cell's text as it ends: python run.py NOTEBOOK."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def print_outputs(cell: nbformat.NotebookNode) -> None:
    for output in cell.get("outputs", ()):
        text = output.get("text") or output.get("data", {}).get("text/plain")
        if text := text or "\n".join(output.get("traceback", [])):
            print(text.rstrip(), end="\n\n", flush=True)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=900)
    with client.setup_kernel(cwd=str(path.parent)):
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
            print_outputs(cell)
