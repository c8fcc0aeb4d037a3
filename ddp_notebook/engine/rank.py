"""Assembles one rank: its components, and the handler of each request."""

import functools
import inspect
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ddp_notebook
from ddp_notebook import channel
from ddp_notebook._compat import c10d, dynamo, features
from ddp_notebook.engine.distributed import device_waits, frameworks, scripts
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.distributed.group import Group
from ddp_notebook.engine.distributed.reductions import (
    PreparedReducers,
    RebuildCheck,
    ReductionCheck,
)
from ddp_notebook.engine.distributed.rendezvous import Rendezvous
from ddp_notebook.engine.distributed.shapes import ShapeCheck
from ddp_notebook.engine.distributed.stream_hooks import StreamedCalls
from ddp_notebook.engine.features.doctor import checks
from ddp_notebook.engine.features.doctor.drills import Drills
from ddp_notebook.engine.features.finite import weights
from ddp_notebook.engine.features.finite.guard import FiniteGuard
from ddp_notebook.engine.features.finite.locator import Locator
from ddp_notebook.engine.features.memory.garbage import Collector
from ddp_notebook.engine.features.memory.meter import Meter
from ddp_notebook.engine.features.retries.attempts import Attempts
from ddp_notebook.engine.features.throughput import DeviceLoad, ThroughputMeter
from ddp_notebook.engine.features.transfer import spawning
from ddp_notebook.engine.features.transfer.error_locals import ErrorLocals
from ddp_notebook.engine.features.transfer.exchange import Exchange
from ddp_notebook.engine.features.transfer.mirror import Mirror
from ddp_notebook.engine.features.transfer.state_sync import StateSync
from ddp_notebook.engine.ipython import completer, debugging, widgets
from ddp_notebook.engine.ipython.console import Console
from ddp_notebook.engine.ipython.reloading import Reloader
from ddp_notebook.engine.ipython.shell import RankShell
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.jobs.abort import AbortHandler
from ddp_notebook.engine.jobs.cells import CellRunner
from ddp_notebook.engine.jobs.changes import ChangeApplier
from ddp_notebook.engine.jobs.effects import EffectRecorder
from ddp_notebook.engine.jobs.functions import FunctionRunner
from ddp_notebook.engine.jobs.main_thread import MainThreadCalls
from ddp_notebook.engine.jobs.observer import Observer
from ddp_notebook.engine.jobs.outcomes import OutcomeReader
from ddp_notebook.engine.jobs.pause import PauseController
from ddp_notebook.engine.jobs.pause_settings import SettingKeeper
from ddp_notebook.engine.jobs.runner import JobRunner
from ddp_notebook.engine.jobs.snapshots import Snapshots
from ddp_notebook.engine.jobs.state import JobStack, JobState, StepRecords
from ddp_notebook.engine.jobs.suspension import JobSuspender
from ddp_notebook.engine.recovery import iterators, rebinding
from ddp_notebook.engine.recovery.counters import Counters
from ddp_notebook.engine.recovery.device_state import DeviceState
from ddp_notebook.engine.recovery.failed_backwards import FailedBackwards
from ddp_notebook.engine.recovery.mistakes import MistakeDetector
from ddp_notebook.engine.recovery.progress import OptimizerHistory, ProgressTracker
from ddp_notebook.engine.recovery.replica_samples import ReplicaSampler, SampleSender
from ddp_notebook.engine.recovery.rollback import Rollback
from ddp_notebook.engine.recovery.sharded_models import ShardedModels
from ddp_notebook.engine.recovery.summaries import Summarizer
from ddp_notebook.engine.runtime import backends
from ddp_notebook.engine.runtime.device import Accelerator
from ddp_notebook.engine.runtime.interrupts import Interrupts
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.engine.runtime.training_threads import TrainingThreads
from ddp_notebook.engine.server import Server
from ddp_notebook.logs import marking_bugs
from ddp_notebook.records import requests as r
from ddp_notebook.records.launch import RankSpec
from ddp_notebook.records.replicas import StateSummary, WholeNumbers
from ddp_notebook.records.requests import Request
from ddp_notebook.records.snapshots import LeftGroups
from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.training import cuda_graphs, metrics, model_records
from ddp_notebook.training.state.model_keys import ModelKeys
from ddp_notebook.training.state.objects import TrainingObjects
from ddp_notebook.training.state.registry import ObjectRegistry
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.hooks import StepHooks
from ddp_notebook.training.steps.listener import StepListener


def assemble(spec: RankSpec, shell: RankShell, server: Server) -> channel.Handlers:
    """Install our hooks, give the shell its first names, and return the handlers."""
    interrupts = Interrupts(RankShell.run_statement.__code__, never_in=inspect.getfile(Rollback))
    hooks = StepHooks()
    for feature in (scripts, frameworks, spawning, widgets, debugging):
        feature.install()
    dynamo.quieten_fake_tensor_errors()
    metrics.recorder.sink = nanny.send
    accelerator = Accelerator(device := torch.device(spec.device))
    on_device = device.type != "cpu" and spec.backend != "gloo"
    # Before the tracker, so that its record of a wait includes the wait at the rendezvous.
    rendezvous = Rendezvous(accelerator, on_device=on_device)
    tracker = OperationTracker(spec.rank, spec.world_size, accelerator, interrupts.guard)
    shapes = ShapeCheck(spec.rank, tracker, interrupts.guard)
    group = Group(spec, accelerator, tracker, rendezvous, shapes)
    variables, registry = Variables(shell, shell.dependence), ObjectRegistry(modules=on_device)
    registry.on_optimizer = model_records.watch_fsdp  # one is made between sharding and training
    metrics.recorder.keys_of = ModelKeys(registry).of
    objects = TrainingObjects(variables.own, registry)
    rollback, streamed = None, []
    if on_device:
        cuda_graphs.install()
        device_waits.install(accelerator, tracker, interrupts.after_wait)
        rollback = Rollback(accelerator, DeviceState(variables, registry, device))
        before, running = rollback.note_new_objects, lambda: jobs.current.number
        streamed = [StreamedCalls(tracker, accelerator, interrupts.guard, before, running)]
        interrupts.after_release = rollback.restore
    shapes.install(device.type)
    rebuilds = RebuildCheck(shapes, tracker, prepared := PreparedReducers())
    backends.install()  # after every other patch of `new_group`
    threads, main_thread_calls = TrainingThreads(), MainThreadCalls(interrupts)
    sharded, history, load = ShardedModels(threads), OptimizerHistory(), DeviceLoad(device)
    locator, counters = Locator(variables, device), Counters(variables, queued=on_device)
    guard = FiniteGuard(registry, locator, variables)

    sender = SampleSender(
        accelerator, lambda: rollback and (rollback.announcements, tracker.errors()), nanny.send
    )

    def new_records(clock: StepClock) -> StepRecords:
        return StepRecords(
            clock,
            progress := ProgressTracker(clock, history, objects, rollback),
            MistakeDetector(
                clock,
                history,
                variables,
                objects,
                lambda: sum(tracker.issued().values()),
                nanny.send,
            ),
            ReplicaSampler(progress, variables, objects, tracker, sender),
            ThroughputMeter(clock, load),
        )

    def note_failed_backward(error: str) -> None:
        if not (error and interrupts.was_stopped(jobs.current.number)):
            jobs.current.failed_backward = error

    def listeners_of(job: JobState) -> list[StepListener]:
        """Every feature that acts at each step, in the order in which they are called."""
        if job.alone:
            return [interrupts, threads, main_thread_calls, job.steps.clock, job.steps.throughput]
        return [
            # These may stop the job, or run others. The step must then look as if it had not begun.
            interrupts,
            *([] if job.in_pause else [pause]),
            threads,
            main_thread_calls,
            prepared,
            rebuilds,
            ReductionCheck(shapes, prepared),
            *streamed,
            guard,
            job.steps.clock,
            # These read the clock, and tell it what to undo with a step.
            *([] if job.in_pause else [job.batches, counters, effects]),
            job.steps.progress,
            job.steps.mistakes,
            FailedBackwards(note_failed_backward),
            job.steps.replicas,
            job.steps.throughput,
        ]

    def handle(request: Request[Any, Any]) -> Any:
        return channel.call(server.handlers, request)

    jobs: JobStack = JobStack(
        hooks=hooks,
        new_records=new_records,
        listeners_of=listeners_of,
        threads=threads,
        registry=registry,
        rollback=rollback,
    )
    effects = EffectRecorder(jobs, variables, accelerator)
    settings = SettingKeeper(variables.own, registry.everything)

    def before_statement() -> None:
        effects.before_statement()
        interrupts.check()

    shell.before_statement = before_statement
    console, meter = Console(), Meter(variables, device, lambda: load.peak)
    observer = Observer(tracker, accelerator if on_device else None, interrupts.probe)
    snapshots = Snapshots(jobs=jobs, group=group, tracker=tracker, observer=observer)
    aborts = AbortHandler(
        jobs=jobs,
        group=group,
        tracker=tracker,
        interrupts=interrupts,
        rollback=rollback,
        sharded=sharded,
    )
    mirror = Mirror(Path(spec.folder, f"{spec.name}-modules"))
    changes = ChangeApplier(variables, mirror, reloader := Reloader(shell), sharded)
    outcomes = OutcomeReader(
        group=group,
        tracker=tracker,
        interrupts=interrupts,
        variables=variables,
        objects=objects,
        meter=meter,
        snapshots=snapshots,
    )
    runner = JobRunner(
        jobs=jobs,
        interrupts=interrupts,
        console=console,
        changes=changes,
        collector=(collector := Collector(variables, registry)),
        aborts=aborts,
        outcomes=outcomes,
    )
    suspender = JobSuspender(
        jobs=jobs,
        interrupts=interrupts,
        tracker=tracker,
        aborts=aborts,
        snapshots=snapshots,
        variables=variables,
        sharded=sharded,
        device=device,
    )
    pause = PauseController(jobs, interrupts, suspender, handle)
    syncing = StateSync(spec.rank, group, variables, objects, interrupts.guard)
    error_locals = ErrorLocals(variables, objects, lambda: jobs.last_error)
    exchange = Exchange(variables, accelerator, aborts.before_read)
    functions = FunctionRunner(
        shell=shell,
        variables=variables,
        reloader=reloader,
        held=exchange.held,
        jobs=jobs,
        interrupts=interrupts,
        accelerator=accelerator,
        meter=meter,
        collector=collector,
    )
    server.on_disconnect += [pause.resume, lambda: functions.give(None)]
    attempts = Attempts(
        spec=spec,
        variables=variables,
        registry=registry,
        sharded=sharded,
        transform=shell.transform_cell,
        check=interrupts.check,
    )
    cells = CellRunner(
        handle=handle,
        shell=shell,
        variables=variables,
        device=device,
        jobs=jobs,
        runner=runner,
        functions=functions,
        effects=effects,
        attempts=attempts,
        counters=counters,
        finite=guard,
        settings=settings,
    )
    drills = Drills(accelerator, tracker)
    numbers = {"rank": spec.rank, "local_rank": spec.local_rank, "world_size": spec.world_size}
    # Hints name our package in full, however the user has imported it.
    modules = {"torch": torch, "dist": dist, "ddp_notebook": ddp_notebook}
    shell.given = {**numbers, "device": device, **modules}
    shell.user_ns.update(shell.given)

    def progress() -> ProgressTracker:
        return jobs.current.steps.progress

    def summarize(also: Collection[str] = ()) -> StateSummary:
        return Summarizer(variables, objects, progress()).summarize(also)

    def memory_use() -> MemoryUse:
        return meter.measure(jobs.last_error, running=jobs.outermost.running)

    def leave_groups() -> LeftGroups:
        left, models = aborts.leave(), objects.models()
        for record, _ in () if left.device_error else models.values():
            record.note_layout()
        return replace(left, layouts={k: m.layout for k, (m, _) in models.items() if m.layout})

    def rebind(layouts: dict[str, list[list[int]]]) -> list[str]:
        for key, (record, _) in objects.models().items():
            record.layout = layouts.get(key)
        # The old groups stay alive until their reducers are gone, and so die without the GIL.
        stale = rebinding.rebind(group.successors(), variables)
        jobs.current.unfinished_backward = False
        sharded.clear_gradients(jobs.current.steps.clock)
        return stale

    handlers = [
        r.ping.handled_by(lambda: None),
        r.missing_features.handled_by(features.missing_at_start),
        r.run_job.handled_by(cells.run_job),
        r.outcome_of.handled_by(cells.outcome_of),
        r.thread_trains.handled_by(lambda: jobs.threads.alive),
        r.run_cell.handled_by(cells.run_cell),
        r.profile_cell.handled_by(cells.profile_cell),
        r.give_item.handled_by(functions.give),
        r.last_error.handled_by(functions.last_error),
        r.forget_call.handled_by(functions.forget),
        r.wrap.handled_by(variables.wrap),
        r.debug.handled_by(lambda: debugging.post_mortem(jobs.last_error)),
        r.leave_groups.handled_by(leave_groups),
        r.host_store.handled_by(group.host_store),
        r.join_group.handled_by(group.join),
        r.rebind.handled_by(rebind),
        r.groups_shared_with.handled_by(c10d.groups_shared_with),
        r.abandon_step.handled_by(lambda models: progress().abandon_step(models)),
        r.summarize.handled_by(summarize),
        r.held_iterators.handled_by(
            lambda: iterators.describe(jobs.current.batches, variables.public())
        ),
        r.seek_iterators.handled_by(lambda *places: iterators.seek(jobs.current.batches, *places)),
        r.number_history.handled_by(
            lambda: WholeNumbers({}, {}) if jobs.current.in_pause else counters.history()
        ),
        r.read_numbers.handled_by(counters.read),
        r.write_numbers.handled_by(counters.write),
        r.watch_numbers.handled_by(counters.watch),
        r.inventory.handled_by(syncing.inventory),
        r.error_locals.handled_by(error_locals.find),
        r.keep_error_locals.handled_by(error_locals.keep),
        r.renew_reducers.handled_by(syncing.renew_reducers),
        r.prepare_sync.handled_by(syncing.prepare),
        r.sync.handled_by(marking_bugs()(syncing.sync)),
        r.repair.handled_by(marking_bugs()(syncing.sync)),
        r.prepare_retry.handled_by(attempts.prepare),
        r.forget_attempts.handled_by(attempts.forget),
        r.catch_up.handled_by(changes.apply),
        r.holdings.handled_by(exchange.holdings),
        r.expect.handled_by(exchange.expect),
        r.stage.handled_by(exchange.stage),
        r.splits.handled_by(variables.splits),
        r.complete.handled_by(lambda code, cursor: completer.complete(shell, code, cursor)),
        r.describe.handled_by(functools.partial(completer.describe, shell)),
        r.names.handled_by(lambda: list(variables.public())),
        r.widget.handled_by(widgets.receive),
        r.memory_use.handled_by(memory_use),
        r.nonfinite_weights.handled_by(lambda: weights.nonfinite(progress(), variables)),
        r.examine.handled_by(lambda: checks.examine(device)),
        r.fail_on_last_rank.handled_by(lambda: checks.drill(tracker, device)),
        r.gpu_drill.handled_by(drills.run),
        r.fill_memory.handled_by(drills.fill_memory),
        r.steps_done.handled_by(pause.steps_done),
        r.pause_at.handled_by(pause.pause_at),
        r.in_pause.handled_by(pause.in_pause),
        r.resume.handled_by(pause.resume),
        r.between_operations.handled_by(
            lambda request: main_thread_calls.call(lambda: handle(request))
        ),
        r.snapshot.handled_by(snapshots.take),
        r.interrupt.handled_by(interrupts.interrupt),
        r.open_prompt.handled_by(lambda: console.open_prompt),
        r.answer.handled_by(console.answer),
        r.prepare_abort.handled_by(aborts.prepare),
        r.abort.handled_by(aborts.abort),
        r.find_shards.handled_by(exchange.find_shards),
        r.gather_shards.handled_by(exchange.gather_shards),
        r.memory.handled_by(group.memory),
        # On the side thread, only these may call the driver.
        r.write.handled_by(accelerator.bound(exchange.write)),
        r.offer.handled_by(accelerator.bound(exchange.offer)),
        r.read.handled_by(accelerator.bound(exchange.read)),
        r.finish_transfer.handled_by(accelerator.bound(exchange.finish)),
        r.take_profile.handled_by(accelerator.bound(cells.take_profile)),
        r.free_memory.handled_by(accelerator.bound(drills.free_memory)),
    ]
    return dict(handlers)
