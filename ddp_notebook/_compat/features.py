"""The private parts of torch that each feature needs. Without them it is off, and training runs."""

import contextlib
import functools
import pkgutil
from collections.abc import Iterator

from ddp_notebook._compat import patching

_DDP = "torch.nn.parallel:DistributedDataParallel"
_C10D = "torch.distributed.distributed_c10d"
_NATIVE = "torch._C:_distributed_c10d"
_OPTIMIZER = "torch._dynamo.backends.distributed:DDPOptimizer"

_MODELS = (
    *(f"{_DDP}.{name}" for name in ("_ddp_init_helper", "_inside_ddp_forward")),
    *(f"{_DDP}.{name}" for name in ("_check_reducer_finalized", "_get_ddp_logging_data")),
    f"{_DDP}._active_ddp_module",
    f"{_NATIVE}.Reducer._remove_autograd_hooks",
)
_GROUPS = tuple(f"{_C10D}:_world.{name}" for name in ("pg_names", "pg_group_ranks", "group_count"))
_OWN_FORWARD = (
    *_MODELS,
    f"{_DDP}._run_ddp_forward",
    "torch.distributed:_DEFAULT_FIRST_BUCKET_BYTES",
    "torch._dynamo:lookup_backend",
)
_CAPTURE = (
    *_OWN_FORWARD,
    f"{_OPTIMIZER}.compile_fn",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "torch._dynamo.exc:Unsupported.add_to_stats",
    "torch._dynamo.utils:get_optimize_ddp_mode",
    "torch._guards:CompileContext.current_compile_id",
    "torch._dynamo.convert_frame:_compile",
)
_RECORDS = (f"{_NATIVE}._dump_fr_trace", f"{_NATIVE}.ProcessGroup._get_sequence_number_for_group")
_NEW_GROUPS = (f"{_C10D}:_new_process_group_helper", f"{_C10D}:_process_group_name")
_PLANS = (
    *_CAPTURE,
    "torch._dynamo.symbolic_convert:TensorifyState.force_specializations",
    "torch._dynamo.utils:to_fake_tensor",
    "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs",
    "torch.autograd:_get_sequence_nr",
)

# What each feature is called, what is lost without it, and what it needs.
_FEATURES = {
    "models": ("Repairing DDP models", "wrap them again after a failure", _MODELS),
    "verdicts": ("Proving deadlocks", "use Interrupt or --timeout", (*_GROUPS, *_RECORDS)),
    "freeing": ("Freeing blocked ranks", "use %ddp restart", (*_GROUPS, *_NEW_GROUPS)),
    "forward": ("Compiling inside DDP", "wrap compiles the module in place", _OWN_FORWARD),
    "splits": ("The split explorer", "torch still splits the graph", _CAPTURE),
    "alignment": ("Aligning splits with buckets", "torch's own splits are used", _PLANS),
}
ALL = tuple(_FEATURES)

_faults: dict[str, str] = {}


def unavailable(feature: str) -> str:
    """A sentence that says why the feature is off, or nothing if it is on."""
    title, instead, needs = _FEATURES[feature]
    why = _faults.get(feature) or next((f"it lacks {n}" for n in needs if not _exists(n)), "")
    return why and f"{title} is unavailable with this torch ({why}): {instead}."


def missing_at_start() -> set[str]:
    """What is said of the features and patches that can be checked without importing Dynamo."""
    return set(map(unavailable, ("models", "verdicts", "freeing"))) - {""} | patching.missing


def _give_up(feature: str, error: Exception) -> None:
    """Turn a feature off, since a hook that exists does not behave as it did."""
    _faults.setdefault(feature, f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def given_up_on_error(feature: str) -> Iterator[None]:
    """Turn a feature off, and go on after the block, if torch's objects are not as it expects."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        _give_up(feature, error)


@functools.cache
def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
