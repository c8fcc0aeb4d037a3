"""Every function of torch, or of Python's library, that we wrap or replace, with the reason."""

import re

import torch
import torch.distributed as dist

from ddp_notebook._compat.patching import Patch

_C10D = "torch.distributed.distributed_c10d"
_GROUP = "torch.distributed:ProcessGroup"
_NATIVE = "torch._C:_distributed_c10d"
_DDP = "torch.nn.parallel:DistributedDataParallel"
_OPTIMIZER = "torch._dynamo.backends.distributed:DDPOptimizer"
_SCHEDULERS = "torch.optim.lr_scheduler"
_COLLECTIVE = re.compile(r"_?(all|reduce|broadcast|gather|scatter|barrier)")


def _collectives() -> list[str]:
    return [f"{_GROUP}.{name}" for name in vars(dist.ProcessGroup) if _COLLECTIVE.match(name)]


def _connecting_methods() -> list[str]:
    """The native methods that make a communicator, and block until its other ranks do too."""
    method, members = "eager_connect_single_device", vars(torch._C._distributed_c10d).values()
    classes = {each for each in members if isinstance(each, type)}
    found = [f"{each.__name__}.{method}" for each in classes if method in vars(each)]
    found += [f"{c.__name__}.__init__" for c in classes if c.__name__ == "ProcessGroupNCCL2"]
    return [f"{_NATIVE}.{name}" for name in found]


# The steps of training. `training/steps/hooks.py` passes these on to its listeners.
ddp_forward = Patch("see a DDP model's forward", f"{_DDP}._inside_ddp_forward")
fsdp_forward = Patch(
    "see an FSDP model's forward",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward",
)
backward = Patch("see a backward", "torch.autograd:_engine_run_backward")
next_batch = Patch(
    "time the wait for data", "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"
)
module_call = Patch("put back the buffers that a --now cell updates", "torch.nn:Module.__call__")
loss_scaling = Patch("tell a scaler's overflow from a bad loss", "torch.amp:GradScaler.scale")
scaler_step = Patch("count the steps that a scaler skips", "torch.amp:GradScaler.step")

# Training objects, as they are made.
new_reducer = Patch("keep a record of each DDP model", f"{_DDP}._ddp_init_helper")
ddp_copy = Patch("tell a DDP model's copy from a new one", f"{_DDP}.__setstate__")
module_copy = Patch("roll back a copied module", "torch.nn:Module.__setstate__")
constructors = Patch(
    "find optimizers, scalers and schedulers that no variable holds",
    "torch.optim:Optimizer.__init__",
    "torch.amp:GradScaler.__init__",
    f"{_SCHEDULERS}:LRScheduler.__init__",
    # These do not call their base class's constructor.
    f"{_SCHEDULERS}:SequentialLR.__init__",
    f"{_SCHEDULERS}:ChainedScheduler.__init__",
    f"{_SCHEDULERS}:ReduceLROnPlateau.__init__",
)
reducer = Patch("end buckets where splits end", "torch.distributed:Reducer")

# Collectives, for the proof of a deadlock.
collectives = Patch("record collectives", *_collectives())
work_wait = Patch("see a wait for a collective", "torch.distributed:Work.wait")
work_future = Patch("see a wait for a hook's collective", "torch.distributed:Work.get_future")
future_wait = Patch("see a wait for a future", "torch._C:Future.wait")
send = Patch("record a send", f"{_GROUP}.send")
recv = Patch("record a receive", f"{_GROUP}.recv")
recv_any = Patch("record a receive from any rank", f"{_GROUP}.recv_anysource")
monitored_barrier = Patch("record a monitored barrier", f"{_GROUP}.monitored_barrier")
batch_start = Patch("record a batch of sends and receives", f"{_GROUP}._start_coalescing")
batch_end = Patch("record a batch of sends and receives", f"{_GROUP}._end_coalescing")
buffer_broadcast = Patch("see DDP broadcast its buffers", "torch.distributed:_broadcast_coalesced")
bucket_rebuild = Patch(
    "keep the weights while DDP rebuilds its buckets",
    "torch._C._distributed_c10d:Reducer._rebuild_buckets",
)
backward_preparation = Patch(
    "see that a DDP model expects gradients",
    "torch._C._distributed_c10d:Reducer.prepare_for_backward",
)
model_verification = Patch(
    "see DDP compare the ranks' models", "torch.distributed:_verify_params_across_processes"
)

# Process groups.
new_group = Patch("free a rank that is making a group", f"{_C10D}:_new_process_group_helper")
split_group = Patch("free a rank that is splitting a group", f"{_GROUP}.split_group")
connecting = Patch("free a rank that is connecting over NCCL", *_connecting_methods())
split_source = Patch("make NCCL subgroups that an abort can end", f"{_C10D}:_get_split_source")
default_timeout = Patch("give subgroups the cluster's timeout", f"{_C10D}:_get_default_timeout")
group_name = Patch("give a new group an old one's name", f"{_C10D}:_process_group_name")
group_shutdown = Patch("drop a broken group without a wait", f"{_GROUP}.shutdown")
sampler_pass = Patch(
    "keep a map's item from reading one rank's share",
    "torch.utils.data:DistributedSampler.__iter__",
)

# Scripts that were written for torchrun.
init_group = Patch(
    "let a script join the ranks' group",
    "torch.distributed:init_process_group",
    f"{_C10D}:init_process_group",
)
destroy_group = Patch(
    "keep the ranks' group when a script ends",
    "torch.distributed:destroy_process_group",
    f"{_C10D}:destroy_process_group",
)
start_method = Patch(
    "let a cell choose a start method twice",
    "multiprocessing:set_start_method",
    "torch.multiprocessing:set_start_method",
)
store_exists = Patch(
    "let a script use the ranks' store",
    "torch.distributed.rendezvous:_torchelastic_use_agent_store",
)
accelerate_state = Patch(
    "have Accelerate train on CPU ranks together", "accelerate.state:PartialState.__init__"
)
trainer_train = Patch(
    "keep DDP on after a Trainer's evaluate", "transformers.trainer:Trainer.train"
)
module_source = Patch("notice edited modules", "importlib.machinery:SourceFileLoader.get_code")

# GPUs. The first four would hold the GIL, which an abort needs, while they wait for a stream.
storage_copy = Patch("abort during a storage's copy", "torch:UntypedStorage.copy_")
storage_pickling = Patch("abort while a tensor is pickled", "torch:UntypedStorage._write_file")
save = Patch("abort during torch.save", "torch:save")
empty_cache = Patch(
    "abort during empty_cache",
    "torch.accelerator:empty_cache",
    "torch.accelerator.memory:empty_cache",
)
# These would hold the driver's lock, which a copy of the weights needs.
tensor_download = Patch(
    "save the weights during a copy to the host",
    "torch:Tensor.cpu",
    "torch:Tensor.tolist",
    "torch:Tensor.numpy",
)
kernel_load = Patch(
    "save the weights while Triton loads a kernel",
    "triton.compiler.compiler:CompiledKernel._init_handles",
)
capture_begin = Patch("see a CUDA graph's capture", "torch.cuda:CUDAGraph.capture_begin")
capture_end = Patch("see a CUDA graph's capture", "torch.cuda:CUDAGraph.capture_end")

# The compiler. All but the first import Dynamo.
torch_compile = Patch(
    "see a call of torch.compile",
    "torch:_TorchCompileWrapper.__init__",
    "torch:_TorchCompileInductorWrapper.__init__",
)
compile_frame = Patch("record compiles", "torch._dynamo.convert_frame:_compile")
compile_graph = Patch("record graphs", "torch._dynamo.output_graph:OutputGraph.call_user_compiler")
graph_break = Patch("record graph breaks", "torch._dynamo.exc:Unsupported.add_to_stats")
recompile_limit = Patch(
    "report the limit on recompiles", "torch._dynamo.convert_frame:exceeds_recompile_limit"
)
compile_backward = Patch(
    "time and cache a backward's compile",
    "torch._dynamo.callback:CompilationCallbackHandler.install_callbacks",
)
ddp_optimizer_init = Patch("take a bucket cap under 1 MiB", f"{_OPTIMIZER}.__init__")
ddp_optimizer_compile = Patch("plan and record splits", f"{_OPTIMIZER}.compile_fn")
split_module = Patch(
    "run splits in the program's order", "torch.fx.passes.split_module:split_module"
)
donated_buffers = Patch(
    "keep a shared split's saved tensors",
    "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs",
)
inference_guard = Patch("leave inference_mode after a failed compile", "torch._C:_InferenceMode")
