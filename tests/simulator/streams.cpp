// Streams, events and graph capture.
#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "device.h"

using namespace std::chrono_literals;

namespace sim {
namespace {

// The driver's queue is finite, and a launch blocks while it is full. NVIDIA does not document its
// size, so this number is an assumption.
// Source: CUDA Runtime API, "API synchronization behavior" (any call may block for resources).
constexpr uint64_t kQueueDepth = 1024;

// Never destroyed, since the streams' threads outlive the process's static objects.
struct State {
  std::mutex mutex;
  std::condition_variable progress;  // a task has finished
  std::vector<Stream*> streams;
  std::map<int, Stream*> default_streams;
  std::map<int, int> made;  // how many streams have each priority
  std::map<const Stream*, std::condition_variable> arrivals;
};
State& state = *new State;

std::atomic<cudaError_t> lost{cudaSuccess};

std::atomic<int> global_captures{0};
std::atomic<bool> capture_spoilt{false};
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

// An event stands for the work that its stream held when it was last recorded.
// Source: CUDA Runtime API, cudaEventRecord.
struct Event {
  struct Record {
    Stream* stream;
    uint64_t position;
    std::shared_ptr<std::chrono::steady_clock::time_point> time;
  };
  // An event that was never recorded counts as complete. Source: CUDA Runtime API, cudaEventQuery.
  bool complete() {
    Record record = latest();
    return !record.stream || record.stream->has_run(record.position);
  }
  Record latest() {
    std::lock_guard lock(mutex);
    return record;
  }
  std::mutex mutex;
  Record record{};
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

cudaError_t unless_lost(bool ready) {
  return lost ? lost.load() : ready ? cudaSuccess : cudaErrorNotReady;
}

// Streams are dealt onto a few hardware queues. Call it with the state's mutex held.
// Source: CUDA Programming Guide, CUDA_DEVICE_MAX_CONNECTIONS.
Stream* add_stream(int device, int priority) {
  int queue = state.made[priority]++ % setting("CUDA_DEVICE_MAX_CONNECTIONS", 8);
  return state.streams.emplace_back(new Stream(device, priority, queue));
}

// A task that cannot begin yet holds up the later ones in its hardware queue, whichever streams they
// are on. Which streams share a queue is not documented. Here only those of high priority are held
// up, since a rollback uses them. Call it with the state's mutex held.
Task behind_hardware_queue(const Stream& own, Task task) {
  for (Stream* other : state.streams) {
    uint64_t before_last = other->position() - (other->position() > 0);
    bool shared = other->device == own.device && other->hardware_queue == own.hardware_queue;
    if (other == &own || !shared || other->has_run(before_last)) continue;
    task = [=] {
      spin_until([=] { return other->has_run(before_last); });
      if (task) task();
    };
  }
  return task;
}

}  // namespace

void Stream::launch(Task task, const char* call) {
  if (capture) return capture->push_back(std::move(task));
  enter_driver(call);
  auto has_room = [this] { return launched_ - finished_ < kQueueDepth; };
  if (!has_room()) with_context_lock([&] { spin_until(has_room); });
  std::lock_guard lock(state.mutex);
  if (priority < 0) task = behind_hardware_queue(*this, std::move(task));
  queue_.push_back(std::move(task));
  ++launched_;
  if (!has_thread_) std::thread(&Stream::work, this).detach();
  has_thread_ = true;
  state.arrivals[this].notify_one();
}

// The thread ends when it has been idle for a while, so that unused streams cost nothing.
void Stream::work() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "sim-stream");
  std::unique_lock lock(state.mutex);
  while (state.arrivals[this].wait_for(lock, 200ms, [this] { return !queue_.empty(); })) {
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (task && !lost) task();
    task = nullptr;
    lock.lock();
    ++finished_;
    state.progress.notify_all();
  }
  has_thread_ = false;
}

void Stream::synchronize() const {
  enter_driver("synchronize");
  spin_until([this, end = position()] { return has_run(end); });
}

Stream* make_stream(int device, int priority) {
  enter_driver("cudaStreamCreate");
  std::lock_guard lock(state.mutex);
  return add_stream(device, priority);
}

Stream& stream_of(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return *reinterpret_cast<Stream*>(handle);
  }
  int device = current_device();
  use_context(device);
  std::lock_guard lock(state.mutex);
  Stream*& stream = state.default_streams[device];
  if (!stream) stream = add_stream(device, 0);
  return *stream;
}

void synchronize_device(int device) {
  std::unique_lock lock(state.mutex);
  std::vector<Stream*> streams = state.streams;
  lock.unlock();
  for (Stream* stream : streams) {
    if (stream->device == device) stream->synchronize();
  }
}

// Short naps stand in for a busy loop, which would starve the other ranks of a small machine.
void spin_until(const std::function<bool()>& ready) {
  if (ready()) return;
  std::unique_lock lock(state.mutex);
  while (!ready() && !lost) state.progress.wait_for(lock, 2ms);
}

void lose_context(cudaError_t error, const std::string& reason) {
  fprintf(stderr, "simulated GPU: %s\n", reason.c_str());
  lost = error;
}

cudaError_t context_error() { return lost; }

cudaError_t forbid_during_capture() {
  if (!global_captures || capture_mode != cudaStreamCaptureModeGlobal) return lost;
  capture_spoilt = true;
  return cudaErrorStreamCaptureUnsupported;
}

}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  *handle = reinterpret_cast<cudaStream_t>(make_stream(current_device(), priority));
  return use_context(current_device());
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return lost; }
cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  *priority = stream_of(handle).priority;
  return lost;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  enter_driver(__func__);
  if (cudaError_t error = forbid_during_capture()) return error;
  Stream& stream = stream_of(handle);
  return unless_lost(stream.has_run(stream.position()));
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  if (cudaError_t error = forbid_during_capture()) return error;
  stream_of(handle).synchronize();
  return lost;
}
cudaError_t cudaDeviceSynchronize() {
  if (cudaError_t error = use_context(current_device())) return error;
  synchronize_device(current_device());
  return lost;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* argument) {
  stream_of(handle).launch([=] { function(argument); });
  return lost;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  enter_driver(__func__);
  *handle = reinterpret_cast<cudaEvent_t>(new Event);
  return use_context(current_device());
}
cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  enter_driver(__func__);
  delete &event_of(handle);
  return lost;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  Stream& stream = stream_of(on);
  auto time = std::make_shared<std::chrono::steady_clock::time_point>();
  stream.launch([time] { *time = std::chrono::steady_clock::now(); }, __func__);
  std::lock_guard lock(event_of(handle).mutex);
  event_of(handle).record = {&stream, stream.position(), time};
  return lost;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) {
  return cudaEventRecord(handle, on);
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  enter_driver(__func__);
  if (cudaError_t error = forbid_during_capture()) return error;
  return unless_lost(event_of(handle).complete());
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  enter_driver(__func__);
  Event::Record record = event_of(handle).latest();
  if (record.stream) spin_until([&] { return record.stream->has_run(record.position); });
  return lost;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!event_of(start).complete() || !event_of(end).complete()) return unless_lost(false);
  auto from = event_of(start).latest().time, to = event_of(end).latest().time;
  if (!from || !to) return cudaErrorInvalidResourceHandle;
  *milliseconds = std::chrono::duration<float, std::milli>(*to - *from).count();
  return lost;
}
// The stream waits for the event as it is now. A later record changes nothing.
// Source: CUDA Runtime API, cudaStreamWaitEvent.
cudaError_t cudaStreamWaitEvent(cudaStream_t waiter, cudaEvent_t handle, unsigned) {
  Event::Record record = event_of(handle).latest();
  if (record.stream) {
    stream_of(waiter).launch(
        [record] { spin_until([&] { return record.stream->has_run(record.position); }); });
  }
  return lost;
}

// Capture of a single stream. A graph is the list of the tasks that were launched meanwhile.
// Source: CUDA Runtime API, cudaStreamBeginCapture.
using Graph = std::vector<Task>;
static thread_local bool began_global_capture;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  stream_of(handle).capture = new Graph;
  global_captures += began_global_capture = mode == cudaStreamCaptureModeGlobal;
  return lost;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(std::exchange(stream_of(handle).capture, nullptr));
  global_captures -= began_global_capture;
  return capture_spoilt.exchange(false) ? cudaErrorStreamCaptureInvalidated : lost.load();
}
cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  enter_driver(__func__);
  *status = stream_of(handle).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return lost;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  Graph* capture = stream_of(handle).capture;
  if (id) *id = reinterpret_cast<uintptr_t>(capture);
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaStreamIsCapturing(handle, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->size();
  return lost;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return lost;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  stream_of(handle).launch([tasks = *reinterpret_cast<Graph*>(executable)] {
    for (const Task& task : tasks) {
      if (task) task();
    }
  });
  return lost;
}
// Graphs are leaked, so that the address of one, which is its capture's id, is never reused.
cudaError_t cudaGraphDestroy(cudaGraph_t) { return lost; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return lost; }

}  // extern "C"
