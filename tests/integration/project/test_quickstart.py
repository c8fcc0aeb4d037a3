"""The quickstart's cells on the GPUs that there are. test_examples.py runs it on CPU ranks."""

import re
from pathlib import Path

import nbformat
import pytest
from faults import gpus

pytestmark = pytest.mark.gpu

NOTEBOOK = Path(__file__).parents[3] / "examples" / "quickstart.ipynb"
# The simulator runs neither Triton's kernels nor fused attention.
SIMULATED = {
    "bucket_cap_mb=2": "bucket_cap_mb=2, compile={'backend': 'aot_eager'}",
    "torch.manual_seed(0)": """torch.manual_seed(0)
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)""",
}


def test_the_quickstart_trains_with_inductor(request):
    on_cpu, simulated = map(request.config.getoption, ("--cpu-for-gpu", "--simulated-gpus"))
    if not on_cpu and not gpus():
        pytest.skip("needs a GPU, and there is none")
    kernel = request.getfixturevalue("kernel")
    *cells, stop = [c.source for c in nbformat.read(NOTEBOOK, 4).cells if c.cell_type == "code"]
    if simulated:
        for old, new in SIMULATED.items():
            cells = [cell.replace(old, new) for cell in cells]
    text = "".join(kernel.run(cell, 300).text for cell in cells)

    assert set(kernel.values("device.type")) == {"cpu" if on_cpu else "cuda"}
    if not simulated:
        assert all(kernel.values("torch._inductor.metrics.generated_kernel_count"))
    losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)$", text, re.MULTILINE)]
    assert len(losses) == 5, text
    assert losses[-1] < losses[0] / 10
    assert "[[8, 5, 3, 5, 6, 2, 9, 5, 1, 4, 1, 3]]" in text
    assert "3 splits, 3 buckets\n" in text
    kernel.run(stop)
