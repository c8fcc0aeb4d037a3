import _asyncio
import gc
import types

from ddp_notebook.engine.recovery import rebinding


def test_the_search_for_a_group_never_asks_what_asyncio_refers_to(monkeypatch):
    """On Python 3.12.3 that corrupts its list of freed objects, and the next collection hangs."""
    original, group, module = gc.get_referents, object(), types.ModuleType("mine")
    module.group, module.other, module.settings = group, [], {"group": group}

    def referents(*objects):
        assert not any(each is _asyncio for each in objects)
        return original(*objects)

    monkeypatch.setattr(gc, "get_referents", referents)
    assert {id(vars(module)), id(module.settings)} <= set(map(id, rebinding._holders([group])))
