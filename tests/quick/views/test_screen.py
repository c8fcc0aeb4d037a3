import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.coordinator.output.log_files import Logs
from ddp_notebook.records.messages import STDERR_BEGIN, STDERR_END, Clear, Text
from ddp_notebook.views.output.merge import blocks, merge
from ddp_notebook.views.output.screen import KEPT_LINES, LINE_CHARS, Screen

ROOM = 10**9


def shown(*chunks):
    screen = Screen()
    for chunk in chunks:
        screen.write(Text(chunk) if isinstance(chunk, str) else chunk)
    return screen.excerpt(ROOM, ROOM)


def err(text):
    return STDERR_BEGIN + text + STDERR_END


@pytest.mark.parametrize(
    ("chunks", "lines"),
    [
        (["a\r\nb"], ["a", "b"]),
        (["\r10%", "\r100%\n"], ["100%"]),
        ([err("\r1/2"), "loss\n", err("\r2/2\n")], ["2/2", "loss"]),
        (["\rout 0", "\n\rin 0\x1b[A", "\n\rin 1\x1b[A", "\rout 1"], ["out 1", "in 1"]),
        (["\rbar", "\r   \r"], []),
        (["\x1b[31mred\n"], ["\x1b[31mred\x1b[0m"]),
        (["\x1b[?25lhid\x1b]0;title\x07den"], ["hidden"]),
        (["old\n", Clear(wait=True)], ["old"]),
        (["old\n", Clear(wait=True), "new\n"], ["new"]),
    ],
)
def test_terminal_behaviour(chunks, lines):
    assert shown(*chunks) == lines


@given(st.lists(st.sampled_from(["a", "é", "\n", "\r", "\x1b[A", "\x1b[1m", err("x")])), st.data())
def test_where_chunks_are_cut_makes_no_difference(tokens, data):
    text = "".join(tokens)
    cut = data.draw(st.integers(0, len(text)))
    assert shown(text[:cut], text[cut:]) == shown(text)


def test_floods_keep_head_and_tail():
    lines = shown("".join(f"{i}\n" for i in range(5000)))
    assert lines[:KEPT_LINES] == [str(i) for i in range(KEPT_LINES)]
    assert "3,000 lines left out" in lines[KEPT_LINES]
    assert lines[-1] == "4999"
    [line] = shown("a" + "x" * 10**6, "z")
    assert (line[0], line[-1]) == ("a", "z")
    assert len(line) < LINE_CHARS + 100


@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=8), min_size=1, max_size=5))
def test_merging_loses_and_reorders_nothing(outputs):
    rows = merge(dict(enumerate(outputs)))
    for rank, lines in enumerate(outputs):
        assert [row.piece for row in rows if rank in row.ranks] == lines


def test_only_differences_are_labelled():
    outputs = {rank: ["start", "leader" if rank == 0 else "worker", "end"] for rank in range(8)}
    assert blocks(merge(outputs), 8) == ["start\n[rank 0]    leader\n[ranks 1-7] worker\nend"]


def test_logs_rotate(tmp_path, monkeypatch):
    monkeypatch.setattr("ddp_notebook.coordinator.output.log_files.FILE_BYTES", 100)
    logs = Logs(tmp_path)
    for i in range(1000):
        logs.write(0, Text(f"{i}\n"))
    assert logs.tail(0, 3) == "997\n998\n999"
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 220
    logs.close()
