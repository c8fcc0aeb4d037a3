"""A loader in a checkpoint on real ranks: each rank's own generators, and a pass that was left."""

SETUP = """
import itertools, random, numpy
class Noisy(torch.utils.data.Dataset):
    def __init__(self, seed): self.rng = numpy.random.default_rng([seed, rank])
    def __len__(self): return 6 * world_size
    def __getitem__(self, index): return index + self.rng.random()
class Shuffling:
    def __init__(self, seed): self.rng = random.Random(seed)
    def __len__(self): return 6 * world_size
    def __iter__(self): return iter(self.rng.sample(range(len(self)), len(self)))
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, seed): self.order = Shuffling(seed)
    def __iter__(self): return iter(self.order)
def make(seed):
    workers = dict(num_workers=2, persistent_workers=True, multiprocessing_context='fork')
    indexed = dn.loader(Noisy(seed), sampler=Shuffling(seed), **workers)
    return dict(indexed=indexed, stream=dn.loader(Stream(seed), **workers))
def read(loaders, epochs, save_at=None):
    seen = []
    for _ in range(epochs):
        for x, y in zip(*loaders.values(), strict=True):
            seen.append((x.item(), y.item()))
            if len(seen) == save_at: dn.save(folder, **loaders)
    return seen
"""


def test_each_rank_gets_back_the_generators_in_its_data(ranks, tmp_path):
    ranks.ddp(f"folder = {str(tmp_path / 'ckpt')!r}{SETUP}whole = read(make(0), 3, 9)")
    said = ranks.ddp("again = make(1); dn.load(folder, **again); rest = read(again, 2)").text
    assert "differ" not in said
    assert "set_epoch" not in said
    assert ranks.values("rest == whole[9:]") == [True] * ranks.n
    ranks.ddp("del again")


def test_only_a_pass_that_the_loop_has_left_is_pointed_out(ranks, tmp_path):
    folder = repr(str(tmp_path / "ckpt"))
    loop = "data = dn.loader(range(9 * world_size), shuffle=True)\nfor n, _ in enumerate(data):\n"
    loop += "    opt.zero_grad(); model(batch(512)).square().mean().backward(); opt.step()\n"
    reload = f"dn.save({folder}, data=data); dn.load({folder}, data=data);"
    ranks.ddp(f"{loop}    if n == 2: break")
    assert "call data.set_epoch(1)" in ranks.ddp(reload).text
    ranks.fault(f"{loop}    assert (n, rank) != (2, last)", "raised", [ranks.last])
    assert "set_epoch" not in ranks.ddp(reload).text
