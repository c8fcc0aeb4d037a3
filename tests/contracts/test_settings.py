"""torch's settings for a process, as a new rank takes them."""

import pickle
import subprocess
import sys

import pytest

from ddp_notebook.engine.features.transfer import torch_settings

PROGRAM = """
import pickle, sys, torch
from ddp_notebook.engine.features.transfer import torch_settings
exec(sys.argv[1])
sys.stdout.buffer.write(pickle.dumps(torch_settings.read()))
"""


def settings_after(code, sent=None):
    command = [sys.executable, "-c", PROGRAM, code]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(sent)))


@pytest.mark.parametrize(
    "code",
    [
        "torch.set_float32_matmul_precision('high'); torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'; torch.backends.cudnn.benchmark = True",
    ],
    ids=["older flags", "newer flags"],
)
def test_another_process_gets_the_same_settings(code):
    sent = settings_after(code)
    assert sent != torch_settings.read()
    assert settings_after("torch_settings.write(pickle.load(sys.stdin.buffer))", sent) == sent
