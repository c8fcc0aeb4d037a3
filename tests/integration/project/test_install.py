"""The package as users get it, away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
from harness import Kernel, slow_but

ROOT = Path(__file__).parents[3]
TRAIN = """
import ddp_notebook as dn
model = dn.wrap(torch.nn.Linear(4, 1), compile={'backend': 'aot_eager'})
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in dn.loader(torch.ones(80, 4), batch_size=2):
    opt.zero_grad(); loss = model(x.to(device)).square().mean(); loss.backward(); opt.step()
"""


@pytest.mark.parametrize("source", slow_but(["wheel", "git"], "wheel"))
def test_installed_package_trains(tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-w", "-o", tmp_path, ROOT], check=True)
        [requirement] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement]
    subprocess.run(pip, check=True)
    assert (site / "ddp_notebook" / "py.typed").exists()
    with Kernel(tmp_path, {"PYTHONPATH": str(site)}) as kernel:
        kernel.ddp(TRAIN)
        assert Path(kernel.values("dn.__file__")[0]).is_relative_to(site)
        assert max(kernel.values("loss.item()")) < 1e-3
