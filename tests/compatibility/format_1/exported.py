# Exported from a notebook. Run it with:
#
#     torchrun --nproc-per-node=2 exported.py

import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
local_rank = int(os.environ["LOCAL_RANK"])
world_size = int(os.environ["WORLD_SIZE"])
device = torch.device("cpu")
os.environ["DDP_NOTEBOOK_DEVICE"] = "cpu"  # for wrap
dist.init_process_group(dist.get_default_backend_for_device(device))

# ---- In[3] ----
import types
import ddp_notebook as dn
from torch import nn
torch.manual_seed(0)
data = torch.arange(24.0).reshape(12, 2) / 24
model = dn.wrap(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)), compile={"backend": "aot_eager"})
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
batches = dn.loader(data, batch_size=2, shuffle=True)
torch.distributed.barrier()  # the next cell waited for every rank

# ---- In[4] ----
for x in batches:
    opt.zero_grad(); loss = model(x).square().mean(); loss.backward(); opt.step()
    dn.log(loss=loss)
torch.distributed.barrier()  # the next cell waited for every rank

# ---- In[5] ----
if torch.distributed.get_rank() == 0:
    print(torch.cat([p.flatten() for p in model.parameters()]).tolist())

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
