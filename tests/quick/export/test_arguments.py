"""`%ddp export --args`: a script with other flags computes what the notebook would have."""

import re
import shlex
import sys

import pytest
from test_local_cells import nb, unloaded  # noqa: F401

from ddp_notebook.export import script
from ddp_notebook.export.command_line import read_script_flags
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.journal import Step
from ddp_notebook.records.launch import Placement, Settings


@pytest.fixture
def book(nb, monkeypatch):  # noqa: F811
    monkeypatch.setattr("ddp_notebook.records.journal._LITERAL_CHARS", 2000)
    return nb


def export(book, names, runs=()):
    placement = Placement(("cpu",), "gloo", "")
    entries = book.journal.entries()
    return script.write(entries, [""], Settings("cpu"), placement, runs=runs, args=names).text


def result(book, monkeypatch, text, line):
    monkeypatch.setattr(sys, "argv", ["train.py", *shlex.split(line)])
    reading = text[text.index("import typing") : text.index("\nimport torch\n")]
    head, forming, rest = re.split(r"(\ndist.init_process_group.*\n)", text)
    return book.result(head + forming + reading + rest)


FOLLOWING = {
    "on the ranks": [("", "n = 2\nm = n * 10"), ("", "result = m")],
    "in a tuple": [("", "k, n = 10, 1 + 1; result = n * k")],
    "pushed": ["n: int = 2", ("n", "result = n * 10")],
    "pushed twice": ["n = 2", ("n", "a = n * 5"), ("n", "result = a + n * 5")],
    "edited and run again": ["n = 7", "n = 2", ("n", "result = n * 10")],
    "a derived literal": ["n = 2\nk = 5", "m = n * k", ("n m", "result = m + n * 5")],
    "never pushed": ["n = 2; m = n * 10", ("m", "result = m")],
    "in a dict": ["cfg = {}", "n = 2", "cfg.update(m=n * 10)", ("cfg", "result = cfg['m']")],
    "in a list": ["n = 2", "ms = []", "ms.append(n * 10)", ("ms", "result = ms[0]")],
    "in a tensor": ["import torch\nn = 2", "x = torch.ones(n, 10)", ("x", "result = x.numel()")],
    "in a function": ["def f(): return n * 10", "n = 2", ("f", "result = f()")],
    "through a function": ["def f(): return n * 10", "n = 2", "m = f()", ("m", "result = m")],
    "with --local": ["%%ddp --local\nn = 2", "m = n * 5", ("m", "result = m + n * 5")],
    "our own name": [("", "script_flags = 10\nn = 2\nresult = n * script_flags")],
    "a parameter of that name": [("", "n = 2\ndef f(n): n *= 10; return n\nresult = f(n)")],
    "in a comprehension": [("", "n = 2"), ("", "k = [n for n in (10,)]\nresult = n * k[0]")],
    "through a file in one cell": [
        "from pathlib import Path\nn = 2",
        "Path('n.txt').write_text(str(n)); m = int(Path('n.txt').read_text())",
        ("m", "result = m * 10"),
    ],
    "beside a file that only the notebook uses": [
        "import json\nn = 2; k = 10",
        "with open('log.json', 'w') as f: json.dump({'n': n}, f, indent=k)",
        "shown = json.loads(open('log.json').readline() + '}')",
        ("n k", "result = n * int(k)"),
    ],
    "beside a pull": ["%ddp pull a", "k = 10", "n = 2", ("n k", "result = n * k")],
}


@pytest.mark.parametrize("cells", FOLLOWING.values(), ids=FOLLOWING)
def test_what_is_derived_follows_the_flag(book, monkeypatch, tmp_path, cells):
    monkeypatch.chdir(tmp_path)
    text = export(book.run(*cells), ["n"])
    assert [result(book, monkeypatch, text, line) for line in ("", "--n 3")] == [20, 30]


def test_a_path_and_a_list_keep_their_kinds(book, monkeypatch):
    book.run("from pathlib import Path\nout = Path('runs')\nsizes = [1]")
    book.run(("out sizes", "sizes.append(9)"), ("sizes", "result = str(out / 'a'), sizes"))
    text = export(book, ["out", "sizes"])
    assert result(book, monkeypatch, text, "--out b --sizes 2 3") == ("b/a", [2, 3])


def test_a_value_that_follows_no_flag_is_still_checked(book, monkeypatch):
    book.run("n = 2", "import os\nnoise = list(os.urandom(99))", ("n noise", "result = n"))
    with pytest.raises(SystemExit, match="noise is not what it was"):
        result(book, monkeypatch, export(book, ["n"]), "--n 3")


REFUSED = [
    ([("", "m = 1")], "no cell of the script assigns it.*plain values: m"),
    (["n = 1", ("", "m = 1")], "no push needs it"),
    ([("", "n = 1\nn = 2")], "more than once"),
    ([("", "n = 1"), ("", "n = 1 # again")], "more than once"),
    (["n = 1", ("n", "n = 1")], "more than once"),
    (["n = 1", "m = n + 1", "n = 2", ("n m", "pass")], r"more than once, in In\[3\], In\[1\]"),
    ([("", "k = 1\nn = k * 2")], "is computed"),
    ([("", "n = 1\nn += 1")], "is computed"),
    (["k = 1", "n = k * 2", ("n", "pass")], r"in In\[2\] it is computed"),
    (["%ddp pull n", ("n", "pass")], "came from the ranks"),
    ([("", "for n in range(3): pass")], "a loop variable"),
    ([("", "if rank: n = 1")], "inside a loop, an if"),
    ([("", "n = 1\ndef f():\n  global n\n  n = 2")], "assigned by f"),
    ([("", "m = n = 1")], "shares its assignment"),
    ([("", "n = {'a': 1}")], "is not a number"),
    (["n = [1]", "n.append(2)", ("n", "pass")], "pushed another value"),
    ([("", f"n = 'hf_{'a1' * 12}'")], "looks like a secret"),
    ([("", "n = 1"), "%ddp pull a", "m = len(a)", ("m", "pass")], "m was pushed, and may depend"),
    (["n = 1", "cfg = {'n': globals()['n']}", ("n cfg", "pass")], r"In\[2\] calls globals"),
    (["n = m = 1", "def f():\n  global m\n  m = n", "f()", ("m", "pass")], "a function in In"),
]


FILES = "import json, os, pickle, torch\nfrom pathlib import Path\nn = 2; path = Path('c.json')"
READ = "m = json.loads(Path('c.json').read_text())"


@pytest.mark.parametrize(
    ("write", "read"),
    [
        ("with open('c.json', 'w') as f: json.dump(n, f)", [READ, ("m", "pass")]),
        ("k = [n * 2]\npath.write_text(json.dumps(k))", [("", READ)]),
        ("with path.open(mode='w') as f: print(n, file=f)", [READ, "k = [m]", ("k", "pass")]),
        ("torch.save(torch.ones(n), os.path.join('.', 'x.pt'))", [("", "torch.load('./x.pt')")]),
        ("k = []; k.append(n); torch.save(k, 'r.pt')", [("", "P = 'r.pt'; torch.load(P)")]),
        ("def keep(v, to): torch.save(v, to)\nkeep(n, 'r.pt')", [("", "torch.load('r.pt')")]),
        ("import shutil; torch.save(n, 'p'); shutil.copy('p', 'q')", [("", "torch.load('q')")]),
        ("import numpy; numpy.save('b', [n])", [("", "numpy.load('b.npy')")]),
        ("c = {'to': 'r.pt'}; torch.save(n, c['to'])", [("", "torch.load(f'{here}/r.pt')")]),
        ("os.mkdir('d'); torch.save(1, f'd/{n}.pt')", [("", "files = os.listdir('d')")]),
        ("def keep(v): path.write_text(str(v))\nkeep(n)", [("path", "path.read_text()")]),
        ("to = 'a.pt'; torch.save(n, to)", ["to = 'b.pt'", ("", "torch.load('a.pt')")]),
        ("for s in 'ab': torch.save(n, f'{s}.pt')", [("", "torch.load(f'{part}.pt')")]),
        ("for i in range(2): torch.save(n, f'x{i}.pt')", [("", "torch.load('x0.pt')")]),
        ("for to in ['a.pt', 'b.pt']: torch.save(n, to)", [("", "torch.load('b.pt')")]),
        ("torch.save(n, 'x0.pt')", [("", "files = glob('x*.pt')")]),
        ("torch.save(n, 'a.csv')", [("", "load_dataset('csv', data_files=['a.csv'])")]),
        ("to = chr(97); torch.save(n, to)", [("to", "torch.load(to)")]),
        ("def keep(v, to='a.pt'): torch.save(v, to)\nkeep(n)", [("", "torch.load('a.pt')")]),
        ("import numpy; numpy.memmap('d', mode='w+', shape=n)", [("", "numpy.memmap('d')")]),
        ("torch.save(n, 'd')", [("", "def fit(p): torch.save(torch.load(p), 'm')\nfit('d')")]),
    ],
)
def test_a_flag_that_passes_through_a_file_is_refused(book, monkeypatch, tmp_path, write, read):
    monkeypatch.chdir(tmp_path)
    book.run(FILES, write, ("n", "pass"), *read)
    with pytest.raises(ArgumentError, match=r"In\[2\] writes \S+ from n, and .* in a variable"):
        export(book, ["n"])


@pytest.mark.parametrize(
    ("write", "later"),
    [
        ("with open('c.json', 'w') as f: json.dump(n, f)", "with open('o') as f: json.load(f)"),
        ("with open('log', 'w') as f: f.write(str(n)); f.write('-')", "'-'.join('ab').split('-')"),
        ("os.mkdir('d'); torch.save(1, f'd/{n}.pt')", "torch.load('data/a.pt')"),
        ("to = chr(97); torch.save(n, to)", "fit(n); torch.load('data.pt'); torch.load(other)"),
        ("torch.save({'n': n, 'data': 'train.csv'}, 'm.pt')", "pd.read_csv('train.csv')"),
        ("torch.save({'n': n, 'device': 'cpu'}, 'm.pt')", "x = x.to('cpu')"),
        ("kinds = ['cat']; torch.save(kinds, f'{n}.pt'); torch.save([n], 'k')", "Data(['cat'])"),
        ("torch.save(n, 'm.pt')", "torch.load(f'shards/{i}.pt')"),
        ("torch.save(n, 'a_b')", "start(name=f'{a}_{b}')"),
        ("print(n, file=open('log', 'w', encoding='utf-8'))", "open('text', encoding='utf-8')"),
        ("k = 3; torch.save(k, f'x{n}.pt')", "int(k)"),
        ("torch.save(n, 'm.pt')", "print('m.pt'); torch.save(1, 'm.pt')"),
        ("torch.save(1, 'data.pt'); torch.save(n, 'm.pt')", "torch.load('data.pt')"),
        ("os.mkdir('d'); torch.save(n, 'd/m.pt')", "os.makedirs('d'); Trainer(output_dir='d')"),
    ],
)
def test_a_file_that_the_script_does_not_read_is_left(book, monkeypatch, tmp_path, write, later):
    monkeypatch.chdir(tmp_path)
    assert "n=2" in export(book.run(FILES, write, ("n", later)), ["n"])


@pytest.mark.parametrize(("cells", "why"), REFUSED)
def test_what_is_ambiguous_is_refused(book, cells, why):
    with pytest.raises(ArgumentError, match=why) as raised:
        export(book.run(*cells), ["n"])
    assert "hf_" not in str(raised.value)


def test_a_change_with_now_is_refused(book):
    steering = Step("In[9]", paused_for=Step("", "n = 5"), ending="finished")
    with pytest.raises(ArgumentError, match=r"In\[9\] changed it with --now"):
        export(book.run(("", "n = 1")), ["n"], [steering])


@pytest.mark.parametrize(
    ("default", "line", "expected"),
    [
        (0, "--a-b 1e-3", 0.001),
        (5, "--a_b 1e3", 1000),
        (5, f"--a-b {2**62 + 1}", 2**62 + 1),
        (0.5, "--a-b=-1", -1.0),
        (False, "--a-b", True),
        (True, "--a-b False", False),
        (True, "--no-a-b", False),
        (True, "", True),
        ("x", "--a-b 007", "007"),
        (None, "--a-b 3", 3),
        (None, "--a-b last.pt", "last.pt"),
        ((0.9, 0.99), "--a-b 1 0.5", (1.0, 0.5)),
        (["a"], "--a-b", []),
    ],
)
def test_a_flag_has_its_defaults_kind(monkeypatch, default, line, expected):
    monkeypatch.setattr(sys, "argv", ["train.py", *line.split()])
    assert repr(read_script_flags(a_b=default).values["a_b"]) == repr(expected)


def test_text_stays_text(book, monkeypatch, capsys):
    note = '100% of "it\'s" %(prog)s {x} \\n\né'
    text = export(book.run(("", f"é = 1; note = {note!r}; result = note")), ["note"])
    assert result(book, monkeypatch, text, "") == note
    for line in ("--help", "--nte 1"):
        with pytest.raises(SystemExit):
            result(book, monkeypatch, text, line)
    said = capsys.readouterr()
    assert ("100% of" in said.out, "%(prog)s" in said.out, "--nte" in said.err) == (True,) * 3


def test_a_pulled_path_leaves_its_variable_known(book):
    book.run("run = [range(2)]", "%ddp pull run.log['a b'][-1] last=run.x", ("run", "result = run"))
    assert book.result() == [range(2)]
    book.run("data = [range(1), a_b_last, last]", ("data", "result = data"))
    with pytest.raises(SystemExit, match="a_b_last came from the ranks"):
        book.result()
