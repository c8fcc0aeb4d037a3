"""Which variables are computed from the rank."""

from ddp_notebook.engine.ipython.rank_dependence import RankDependence


def test_which_variables_depend_on_the_rank():
    dependence = RankDependence()
    dependence.follow("a = data[rank::2]\nb, c = len(a), 1\nd = 1\nif rank == 0: e = 1\nf = rank")
    dependence.follow("f = 1\ndef g(): h = rank\ni = int(os.environ['RANK']); j = dist.get_rank()")
    assert dependence.names == set("abceij")
    dependence = RankDependence()
    dependence.follow("""
def shard(): mine = dist.get_rank(); return files[mine]
def train():
    if rank == 0: print(loss)
    return loss
class Trainer:
    def __init__(self): self.main = rank == 0
class Lora:
    def __init__(self, rank): self.rank = rank
a, b, c, d = 1, 2, 3, {}
a = shard(); b = train(); c = Trainer(); d['out'] = f'run{rank}'; e = Lora(8)""")
    assert dependence.names == {"shard", "Trainer", "a", "c", "d"}
