"""Simulated GPUs that, like a T4, have no bfloat16."""

import re
from pathlib import Path

import nbformat
import pytest
from faults import SETUP, gpus
from harness import Kernel

pytestmark = [pytest.mark.nccl, pytest.mark.simulated]

EXAMPLE = Path(__file__).parents[3] / "examples" / "kaggle_colab.ipynb"
STEPS = """
def steps(dtype, **options):
    global model, opt
    model = dn.wrap(net, bucket_cap_mb=1, compile=options or True)
    opt, scaler = torch.optim.SGD(net.parameters()), torch.amp.GradScaler()
    for _ in range(2):
        with torch.autocast('cuda', dtype):
            loss = model(batch()).float().square().mean()
        opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
net = Net()"""


@pytest.fixture(scope="module")
def t4(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("t4"), {"SIMULATED_GPU_ARCH": "75"}) as kernel:
        yield kernel


def codes(kernel):
    return kernel.value("[f['code'] for f in _dn.current().splits().to_dict()['findings']]")


def test_bfloat16_is_explained_and_the_advice_works(t4):
    t4.ddp(SETUP + STEPS)
    assert "no-bfloat16" in t4.ddp("steps(torch.bfloat16)").text
    t4.ddp("steps(torch.bfloat16)")
    advice = t4.run("%ddp splits").text
    assert "no-bfloat16: This GPU has no bfloat16" in advice

    # The simulator cannot run Triton, so this is what ptxas says on a T4.
    refusal = "ptxas error : Feature 'cvt with .f32.bf16' requires .target sm_80 or higher"
    hint = t4.fail(f"%%ddp\nraise RuntimeError({refusal!r})").traceback.partition("Hint:")[2]
    for text in (advice, hint):
        assert all(words in text for words in ("torch.float16", "GradScaler", "compiler.reset"))

    before = t4.values("digest(net)")
    t4.ddp(re.search(r"torch\.compiler\.reset\(\)", advice)[0])
    assert t4.values("digest(net)") == before
    assert "3 splits" in t4.ddp("steps(torch.float16, backend='aot_eager')").text
    assert codes(t4) == []
    assert len({*t4.values("digest(net)"), *before}) == 2


def test_the_doctor_says_so(t4):
    assert "This GPU has no bfloat16" in t4.run("%ddp doctor").text


@pytest.mark.parametrize("n", [2, 1])
def test_the_example_trains_in_float16(t4, n):
    t4.run(f"%ddp restart -n {min(n, gpus())}")
    cells = [c.source for c in nbformat.read(EXAMPLE, 4).cells if c.source.startswith("%%ddp")]
    quick = "bucket_cap_mb=1, compile={'backend': 'aot_eager'}"  # for want of Triton
    text = "".join(t4.run(cell.replace("bucket_cap_mb=1", quick)).text for cell in cells)
    assert t4.values("(str(dtype), scaler.is_enabled())") == [("torch.float16", True)] * n
    losses = [float(loss) for loss in re.findall(r"^epoch \d: loss (\S+)$", text, re.MULTILINE)]
    assert losses[-1] < losses[0] / 3
    assert "3 splits" in text
