"""Finding the notebook that a runner executes."""

import nbformat
import pytest

from ddp_notebook.magics.batch_notebook import BatchNotebook

RAN = ["", "a = 1", "# Parameters\na = 2\n", "%%ddp --background\ntrain()"]


def write(path, *sources, skipped=()):
    new = nbformat.v4.new_code_cell
    cells = [*map(new, sources), *(new(s, metadata={"tags": ["skip-execution"]}) for s in skipped)]
    cells.append(nbformat.v4.new_markdown_cell("The end"))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def test_cells_that_do_not_run_and_papermills_own_do_not_count(tmp_path):
    write(tmp_path / "a.ipynb", RAN[1], RAN[3] + "\n", " ", skipped=["%ddp wait"])
    write(tmp_path / "other.ipynb", RAN[3], "b = 1")
    assert BatchNotebook(tmp_path, RAN).has_ended(RAN) is True


def test_a_cell_that_comes_twice_ends_it_the_second_time(tmp_path):
    write(tmp_path / "a.ipynb", RAN[1], RAN[3], RAN[3])
    notebook = BatchNotebook(tmp_path, RAN)
    assert (notebook.has_ended(RAN), notebook.has_ended([*RAN, RAN[3]])) == (False, True)


def test_files_that_disagree_tell_nothing(tmp_path):
    write(tmp_path / "a.ipynb", *RAN)
    write(tmp_path / "b.ipynb", *RAN, "%%ddp --now\nenough = True")
    assert BatchNotebook(tmp_path, RAN).has_ended(RAN) is None


@pytest.mark.parametrize("text", ["", "[]", '{"cells": [1]}', '{"worksheets": []}'])
def test_a_file_that_is_no_notebook_tells_nothing(tmp_path, text):
    (tmp_path / "a.ipynb").write_text(text)
    assert BatchNotebook(tmp_path, RAN).has_ended(RAN) is None
