"""Ties each call that needs running ranks to the code that answers it."""

import functools
from collections.abc import Callable
from typing import Any

from ddp_notebook.coordinator import doctor
from ddp_notebook.coordinator.session import Session
from ddp_notebook.protocol import calls
from ddp_notebook.records import requests


def handlers_of(session: Session) -> dict[str, Callable[..., Any]]:
    rpc, cells, transfers, if_free = session.rpc, session.cells, session.transfers, session.if_free
    handlers = [
        calls.take_up.handled_by(cells.take_up),
        calls.wait_for_turn.handled_by(session.wait_for_turn),
        calls.pause.handled_by(session.pause),
        calls.resume.handled_by(session.resume),
        calls.run.handled_by(session.run),
        calls.variables.handled_by(session.functions.variables),
        calls.give_item.handled_by(session.functions.give),
        calls.common_error.handled_by(session.functions.common_error),
        calls.forget_call.handled_by(session.functions.forget),
        calls.wait.handled_by(cells.wait),
        calls.interrupt.handled_by(cells.interrupt),
        calls.wrap.handled_by(session.wrap),
        calls.debug.handled_by(session.debug),
        calls.sync.handled_by(session.sync),
        calls.replace.handled_by(session.replace),
        calls.begin_push.handled_by(transfers.begin_push),
        calls.expect.handled_by(transfers.expect),
        calls.write.handled_by(transfers.write),
        calls.stage.handled_by(transfers.stage),
        calls.end_pull.handled_by(transfers.end_pull),
        calls.end_push.handled_by(transfers.end_push),
        calls.begin_pull.handled_by(transfers.begin_pull),
        calls.read.handled_by(transfers.read),
        calls.drop_transfer.handled_by(transfers.drop),
        calls.widget.handled_by(session.workers.send_to_widget),
        calls.overview.handled_by(session.overview),
        calls.splits.handled_by(lambda name: session.read(requests.splits(name))),
        calls.memory.handled_by(lambda: session.read(requests.memory_use())),
        calls.metrics.handled_by(rpc.transcripts.metrics),
        calls.profile.handled_by(lambda: cells.profile),
        calls.logs.handled_by(lambda ranks, alone: rpc.logs.excerpt(ranks, alone=alone)),
        calls.names.handled_by(lambda: if_free(0, requests.names())),
        calls.complete.handled_by(lambda rank, *place: if_free(rank, requests.complete(*place))),
        calls.describe.handled_by(lambda rank, *place: if_free(rank, requests.describe(*place))),
        calls.examine.handled_by(functools.partial(doctor.examine, session)),
    ]
    return dict(handlers)
