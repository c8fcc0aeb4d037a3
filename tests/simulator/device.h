// What the simulator's files share: one process's view of the simulated GPUs.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <cuda_runtime_api.h>

namespace sim {

// One piece of work on a stream. An empty task takes a place in the queue and does nothing.
using Task = std::function<void()>;

// Work runs in the order given, on a thread of the stream's own, after the call has returned.
// Source: CUDA Runtime API, cudaLaunchKernel and cudaStreamQuery.
class Stream {
 public:
  Stream(int device, int priority, int hardware_queue)
      : device(device), priority(priority), hardware_queue(hardware_queue) {}

  // Queues a task. While the queue is full it blocks, with the context's lock held.
  void launch(Task task, const char* call = "launch");
  // How many tasks have been launched. Pass the number to `has_run` later.
  uint64_t position() const { return launched_; }
  bool has_run(uint64_t position) const { return finished_ >= position; }
  void synchronize() const;

  const int device;
  const int priority;
  const int hardware_queue;
  // While this is set, tasks are added to it and do not run.
  std::vector<Task>* capture = nullptr;

 private:
  void work();

  std::deque<Task> queue_;
  std::atomic<uint64_t> launched_{0}, finished_{0};
  bool has_thread_ = false;
};

// The stream that a handle names. The null handle is the current device's default stream.
Stream& stream_of(cudaStream_t handle);
Stream* make_stream(int device, int priority);
void synchronize_device(int device);

// Blocks until `ready` returns true or the context is lost. The thread keeps using CPU time, as a
// real one does. Source: CUDA Runtime API, cudaSetDeviceFlags, on cudaDeviceScheduleAuto.
void spin_until(const std::function<bool()>& ready);

// Every call that can block begins with this. It waits while another thread has the context's lock.
// With SIMULATED_BLOCKING=1 it also waits while a collective is stuck, which is the worst that CUDA
// allows. Source: CUDA Runtime API, "API synchronization behavior" (any call may block).
void enter_driver(const char* call);
// Calls `wait` with the context's lock held. Source: torch's ProcessGroupNCCL.cpp, in
// finishedGPUExecutionInternal; https://github.com/meta-pytorch/torchcomms/pull/2334.
void with_context_lock(const std::function<void()>& wait);
// How many communicators exist, and how many of their kernels have waited long for a peer.
extern std::atomic<int> communicators, stuck_collectives;

// Takes a device's memory outside torch's allocator, or gives it back if `bytes` is negative.
bool reserve_memory(int device, int64_t bytes);

// After a device-side assert, queued work is dropped and every later call returns the error.
// Source: CUDA Runtime API, cudaError, on cudaErrorAssert.
void lose_context(cudaError_t error, const std::string& reason);
cudaError_t context_error();

int current_device();
// Makes the device's primary context if this process has none, and notes that in the machine's
// folder. Returns an error in a process that was forked after CUDA had started.
cudaError_t use_context(int device);
bool has_context(int device);

// A call that is forbidden while any thread captures a graph in global mode. It spoils the capture.
// Source: CUDA Runtime API, cudaThreadExchangeStreamCaptureMode.
cudaError_t forbid_during_capture();

// While an operator's own host code runs, its kernels only take places in the queue. operators.cpp
// then launches a task that computes the results.
bool& inside_operator();
// A kernel for which the simulator has no code.
cudaError_t launch_kernel(const std::string& name, cudaStream_t handle);

// The value of an environment variable that holds a number.
long setting(const char* name, long otherwise);
// A file in the folder that all the machine's processes share.
std::string machine_file(const std::string& name);

}  // namespace sim
