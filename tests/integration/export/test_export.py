"""%ddp export."""

import subprocess
import sys


def test_torchrun_gets_the_notebooks_result(kernel):
    def run(cell_id, code, **metadata):
        return kernel.begin(code, {"cellId": cell_id, **metadata}).finish()

    assert "Run them first" in kernel.refuse("%ddp export train.py")
    run("start", "%ddp start -n 2 --device cpu\nlr, table = 0.1, range(3)\n%ddp push lr table")
    run("model", "%%ddp\nmodel = 'first version'")
    run(
        "fetch",
        "%%ddp --rank0-first\nif rank == 0: open('n', 'w').write('3')\nn = int(open('n').read())",
    )
    run("model", "%%ddp\nfrom torch import nn\ntorch.manual_seed(0)\nmodel = nn.Linear(2, 1)")
    assert "UsageError" in run("model", "%%ddp --rnks 0\nmodel = None").text
    run("gone", "%%ddp\nn = n")
    assert run("raises", "%%ddp\nnever = 1 / 0", deletedCells=["gone"]).error
    cell = kernel.begin(
        "%%ddp\nimport os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    )
    cell.wait_for("waiting")
    kernel.interrupt()
    cell.finish()
    run("auto", "%ddp auto on")
    run("eager", "torch._dynamo.config.disable = True")
    run("train", """%%ddp --wrap model
import ddp_notebook as dn
opt = torch.optim.SGD(model.parameters(), lr)
for x in dn.loader(torch.arange(4.0 * n).reshape(-1, 2) / 9, shuffle=True):
    opt.zero_grad(); loss = model(x).square().sum(); loss.backward(); opt.step()
    dn.log(loss=loss)""")  # fmt: skip
    result = run(
        "show", '%%ddp --ranks 1\nprint("""weights\n  are""", model.module.weight.tolist())'
    )

    said = kernel.run("%ddp export train.py").text
    text = (kernel.cwd / "train.py").read_text()
    assert "Wrote 7 cells" in said
    assert "from the latest runs" in said
    assert "Left out, since they raised" in said
    for flag in ("lr was pushed", "table was pushed", "was interrupted", "ran 2 times"):
        assert flag in said
        assert flag in text
    assert [word for word in ("first version", "never", "n = n") if word in text] == []
    assert "--force" in kernel.refuse("%ddp export train.py")
    assert "must end in .py" in kernel.refuse("%ddp export notes.ipynb --force")
    kernel.run("%ddp stop\n%ddp export train.py --force")

    (kernel.cwd / "go").touch()
    (kernel.cwd / "n").unlink()
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    output = subprocess.check_output(
        [*torchrun, "--nproc-per-node=2", "train.py"], cwd=kernel.cwd, text=True
    )
    assert "weights\n  are" in result.text
    assert output.count("weights\n  are") == 1
    assert result.lines[-1].split("are ")[1] in output
    assert output.count("step 2: loss") == 1
