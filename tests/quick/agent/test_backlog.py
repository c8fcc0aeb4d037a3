"""A nanny's backlog delivers each message once and in order, whatever is lost on the way."""

from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook import channel
from ddp_notebook.agent import backlog
from ddp_notebook.records.messages import Received, Reply, Text
from ddp_notebook.records.series import Scalars


class Notebook:
    def __init__(self):
        self.number, self.messages, self.saved = 0, [], (0, [])
        self.serial = 1

    def take(self, queue, lose=False):
        if message := queue.peek():
            queue.note_sent(message)
            if message.previous == self.number and not lose:
                self.number = message.number
                self.messages = [*self.messages, channel.decode([message.pickled])]
        return message

    def acknowledge(self, queue):
        queue.acknowledge(Received(self.number, self.saved[0], self.serial))

    def drain(self, queue):
        for _ in range(128):
            self.acknowledge(queue)
        while self.take(queue):
            pass
        return self.messages


@given(st.lists(st.sampled_from(["send", "take", "lose", "ack", "save", "kill"]), max_size=80))
def test_each_message_arrives_once_and_in_order(events):
    queue, notebook, sent = backlog.Backlog(), Notebook(), []
    for event in events:
        if event == "send":
            sent.append(Text(str(len(sent))))
            queue.append(channel.dumps(sent[-1]))
        elif event == "ack":
            notebook.acknowledge(queue)
        elif event == "save":
            notebook.saved = notebook.number, notebook.messages
        elif event == "kill":
            notebook.number, notebook.messages = notebook.saved
            notebook.serial += 1
        else:
            notebook.take(queue, lose=event == "lose")
    assert notebook.drain(queue) == sent


def test_a_flood_loses_its_oldest_text_and_no_reply_or_logged_value(monkeypatch):
    monkeypatch.setattr(backlog, "OUTPUT_BYTES", 20_000)
    queue = backlog.Backlog()
    for step in range(1000):
        for message in (Text(f"{step:100}"), Scalars({"loss": ([step], [0.0])}), Reply(step)):
            queue.append(channel.dumps(message))
    got = Notebook().drain(queue)
    texts = [each.text for each in got if isinstance(each, Text)]
    assert len(got) - len(texts) == 2000
    assert "left out" in texts[0]
    assert [int(text) for text in texts[1:]] == list(range(1001 - len(texts), 1000))
    assert 40 < len(texts) < 200
