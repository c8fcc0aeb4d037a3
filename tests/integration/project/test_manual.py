"""Runs the code of the manual's worked pages, read from the pages, in a real kernel.

Each `python` block is a cell. A `text` block right after it has what that cell must show, where
`...` stands for any text. The cell must fail only if that begins with `RankError`.
"""

import json
import re
from pathlib import Path

import pytest
from harness import Kernel

ROOT = Path(__file__).parents[3]
CELL = re.compile(r"^```python\n(.*?)^```\n(?:```text\n(.*?)^```\n)?", re.M | re.S)

# Saves a tiny random model and a tokenizer where `from_pretrained` looks before it downloads.
STAND_IN = """
import tokenizers, transformers
words = ["<eos>", "+", "=", *map(str, range(32))]
numbers = {word: number for number, word in enumerate(words)}
core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<eos>"))
core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(name)
config = transformers.LlamaConfig(
    vocab_size=len(words), hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2, initializer_range=0.2,
)
transformers.set_seed(0)
transformers.LlamaForCausalLM(config).save_pretrained(name)
"""


def follow(kernel, page, edits=()):
    """Run a page's cells, and check what they show. Yields each cell, once it has ended.

    Each of `edits` is a text in the page, and what takes its place.
    """
    text = (ROOT / page).read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    for code, expected in CELL.findall(text):
        cell = kernel.fail(code) if expected.startswith("RankError") else kernel.run(code, 300)
        shown = cell.text + cell.traceback
        pattern = ".*".join(re.escape(part.strip()) for part in expected.split("..."))
        assert re.search(pattern, shown, re.S), f"{page} promises:\n{expected}\nShown:\n{shown}"
        yield cell


def losses(kernel):
    return kernel.value("_dn.current().metrics().to_dict()['loss']['mean']")


def assert_ranks_agree(kernel, model):
    first, second = kernel.values(f"[p.sum().item() for p in {model}.parameters()]")
    assert first == second


@pytest.fixture(scope="module")
def _shared(tmp_path_factory):
    env = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    with Kernel(tmp_path_factory.mktemp("manual"), env) as started:
        yield started


@pytest.fixture
def notebook(_shared):
    """A kernel whose variables are cleared, as are its ranks', so that a page must define all."""
    _shared.ddp("%reset -f")
    _shared.run("%reset -f")
    return _shared


@pytest.mark.slow
def test_tutorial(tmp_path):
    with Kernel(tmp_path, {"CUDA_VISIBLE_DEVICES": ""}, load=False) as kernel:
        cells = follow(kernel, "docs/tutorial.md")

        def run_until(text):
            return next(cell for cell in cells if text in cell.text + cell.traceback)

        run_until("2 splits")
        assert losses(kernel)[-1] < losses(kernel)[0] / 2
        report = run_until("a bad batch").traceback
        assert 'raise ValueError("a bad batch")' in report
        assert "loss.backward()" in report
        assert kernel.values("{int(s['step']) for s in opt.state.values()}") == [{64 + 10}] * 2
        assert float(re.findall(r"accuracy (\S+)", run_until("accuracy").text)[0]) > 0.8
        assert_ranks_agree(kernel, "model")
        trained = kernel.values("dn.unwrap(model)[0].bias.tolist()")[0]
        explorer, _ = cells
        assert any("<script" in page for page in explorer.bundles("text/html"))
        assert kernel.value("model[0].bias.tolist()") == trained


@pytest.mark.slow
def test_the_readmes_example(notebook):
    *_, training = follow(notebook, "README.md")
    assert losses(notebook)[-1] < losses(notebook)[0] / 2
    assert "model: 2 splits, 2 buckets" in training.text


@pytest.mark.slow
def test_lora(notebook):
    pytest.importorskip("trl")
    [name] = re.findall(r'name = "(.*)"', (ROOT / "docs/lora.md").read_text())
    notebook.ddp(f"name = {name!r}{STAND_IN}", "--ranks 0")
    list(follow(notebook, "docs/lora.md"))
    logged = losses(notebook)
    assert len(logged) == 256 / 8 / 2
    assert sum(logged[-4:]) < sum(logged[:4])
    assert_ranks_agree(notebook, "trainer.model")
    assert json.loads((notebook.cwd / "adapter/adapter_config.json").read_text())["r"] == 8
    assert notebook.value("type(model).__name__") == "PeftModelForCausalLM"


def test_cross_validation(notebook):
    list(follow(notebook, "docs/cross-validation.md"))
    runs = notebook.value("sorted(cluster.metrics().to_dict()['loss']['runs'])")
    assert runs == ["fit(0)", "fit(0) #2", *(f"fit({fold})" for fold in range(1, 5))]


def test_sweeps(notebook):
    pytest.importorskip("optuna")
    list(follow(notebook, "docs/sweeps.md"))
    assert notebook.value("[each.state.is_finished() for each in study.trials]") == [True] * 10


def test_contrastive(notebook):
    without_inductor = ("128, 32)))", "128, 32)), compile={'backend': 'aot_eager'})")
    list(follow(notebook, "docs/contrastive.md", [without_inductor]))
    assert losses(notebook)[-1] < losses(notebook)[0] * 0.75
    assert_ranks_agree(notebook, "model")
