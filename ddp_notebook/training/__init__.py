"""Runs wherever a model trains: on a rank, under torchrun or in one plain process."""

import sys

from ddp_notebook.training.moved_modules import MovedModuleFinder

sys.meta_path.append(MovedModuleFinder())
