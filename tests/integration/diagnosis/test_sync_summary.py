"""`%ddp sync` says what it has not copied, and each piece of its advice works."""

import re

MAIN = """
import ipywidgets
slider = ipywidgets.IntSlider(3); controls = {'rate': slider}
button = ipywidgets.Button(); button.on_click(model.zero_grad)
def main():
    net = dn.wrap(Net(8), compile=False)
    opt = torch.optim.Adam(net.parameters())
    train(net, opt, 2, 8)
    global reached; reached = digest(net, opt)
    if rank == 1: os._exit(1)
    dist.barrier()
class Shelf: net = dn.wrap(nn.Linear(2, 2), compile=False)
os.hidden = dn.wrap(nn.Bilinear(2, 2, 2), compile=False)
bare = Net(4).to(device); os.wrapper = dn.wrap(bare, compile=False)
"""


def test_a_model_that_was_local_to_main_can_be_kept_and_a_widget_made_again(ranks):
    ranks.ddp(MAIN)
    report = ranks.fail("%%ddp\nmain()").traceback
    assert "%ddp sync net main_opt --from 0" in report
    text = ranks.follow(report, "%ddp sync")
    assert text.lstrip().startswith("Synced model, opt from rank 0.\n")
    assert "About to be lost: net in main(), opt in main()\n" in text
    kept = ranks.follow(text, "%ddp sync")
    assert kept.lstrip().startswith("Synced net, main_opt from rank 0.")
    assert "About to be lost" not in kept
    assert ranks.assert_equal("digest(net, main_opt)") == ranks.assert_equal("reached")
    assert ranks.ddp("train(net, main_opt, 2, 8)").lines == []
    assert ranks.assert_equal("digest(net, main_opt)") != ranks.assert_equal("reached")
    ranks.assert_equal()

    assert "Not copied: a Bilinear model\n" in text
    assert "Not copied: a Linear model" not in text  # it has gone with its class
    ranks.ddp("found = os.hidden", "--ranks 0")
    ranks.run("%ddp sync found")
    ranks.assert_equal("digest(found)")
    assert "Not copied: the DDP wrapper of bare\n" in text
    weights = ranks.assert_equal("digest(bare)")
    ranks.ddp("bare = dn.wrap(bare, compile=False)")
    assert ranks.assert_equal("digest(bare)") == weights

    note = re.search(
        r"slider \(a widget\), controls \(a widget\), button .*\n.*\n.*%%ddp (.*)", text
    )
    cell = ranks.ddp("slider = ipywidgets.IntSlider(3); display(slider)", note[1])
    [view] = cell.bundles("application/vnd.jupyter.widget-view+json")
    change = {"comm_id": view["model_id"], "data": {"method": "update", "state": {"value": 7}}}
    ranks.client.shell_channel.send(ranks.client.session.msg("comm_msg", change))
    assert ranks.values("slider.value")[:2] == [3, 7]
    assert "Assign the widget's value" in ranks.refuse("%ddp sync slider --from 1")
    ranks.ddp("rate = slider.value", "--ranks 1")
    ranks.run("%ddp sync rate --from 1")
    assert ranks.assert_equal("rate") == 7


def test_a_local_trainer_that_every_rank_has_can_be_kept(ranks):
    ranks.ddp("""
class Trainer:
    def fit(self):
        self.net = dn.wrap(Net(8), compile=False)
        self.opt = torch.optim.Adam(self.net.parameters())
        train(self.net, self.opt, 2, 8)
        global reached; reached = digest(self.net, self.opt)
        1 / 0""")
    ranks.fail("%%ddp\nTrainer().fit()")
    text = ranks.run("%ddp sync").text
    assert "About to be lost: self in fit()\n" in text
    ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal("digest(fit_self.net, fit_self.opt) == reached")
    assert ranks.ddp("train(fit_self.net, fit_self.opt, 2, 8)").lines == []
