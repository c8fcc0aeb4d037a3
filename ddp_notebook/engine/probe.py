"""A short-lived process that tells the notebook what hardware torch finds."""

import os
import pickle

from ddp_notebook.records.launch import Hardware


def main() -> None:
    """Write a pickled `Hardware` to standard output."""
    answer = os.dup(1)
    os.dup2(2, 1)  # whatever the import prints must not mix with the answer
    import torch
    import torch.distributed as dist

    built_for = torch.accelerator.current_accelerator()
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present else 0
    hardware = Hardware(
        accelerator=present.type if present and count else None,
        count=count,
        built_for=built_for.type if built_for else None,
        default_backends=dict(dist.Backend.default_device_backend_map),
        backends=tuple(
            name
            for name in dist.Backend.backend_list
            if name not in ("undefined", "fake") and dist.is_backend_available(name)
        ),
    )
    os.write(answer, pickle.dumps(hardware))
    os._exit(0)
