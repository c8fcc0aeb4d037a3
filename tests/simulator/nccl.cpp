// NCCL's API for blocking communicators, and the faults that tests can inject.
#include <signal.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "communicator.h"
#include "reductions.h"

using namespace sim;

namespace {

// Each is connected when it is first used. The choice between them stands in for NCCL's tuning.
enum Algorithm { kNone, kRing, kTree, kNvls };
constexpr size_t kLargeBytes = 1 << 20;
// Buffers on the device: one for each channel and peer. Source: src/transport/p2p.cc.
constexpr int64_t kConnectionBytes = 10 << 20, kInitBytes = 4 * kConnectionBytes;

// A send or a receive.
struct Transfer {
  bool sending;
  int peer;
  char* data;
  size_t size;
};

// A call that has not been launched: a collective's kernel, or else a transfer.
struct Call {
  Communicator* communicator;
  Stream* stream;
  Algorithm algorithm;
  Task kernel;
  Transfer transfer;
};

// Counts the calling thread for as long as it exists.
struct Counted {
  explicit Counted(std::atomic<int>& count) : count(count) { ++count; }
  ~Counted() { --count; }
  std::atomic<int>& count;
};

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;

std::mutex& registry_mutex = *new std::mutex;
std::vector<Communicator*>& registry = *new std::vector<Communicator*>;
std::atomic<bool> die_in_init{false}, hang_in_abort{false};

Communicator& of(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }

// An init fails on a lost context before it reaches its peers (ncclCommInitRankDev, src/init.cc).
ncclResult_t make(ncclComm_t* handle, const std::string& id, int size, int rank) {
  if (use_context(current_device())) return ncclUnhandledCudaError;
  if (die_in_init) kill(getpid(), SIGKILL);
  auto* communicator = new Communicator(id, size, rank);
  if (!communicator->reserve(kInitBytes)) return ncclUnhandledCudaError;
  ++communicators;
  // Source: src/init.cc, initTransportsRank, on runtimeConn.
  if (!setting("NCCL_RUNTIME_CONNECT", 1)) communicator->connected_algorithms = {kRing, kTree, kNvls};
  *handle = reinterpret_cast<ncclComm_t>(communicator);
  std::lock_guard lock(registry_mutex);
  registry.push_back(communicator);
  return ncclSuccess;
}

// A group's transfers all make progress together. Source: docs/userguide/source/usage/p2p.rst.
void run_transfers(Communicator& c, std::vector<Transfer> transfers) {
  c.poll([&] {
    std::set<std::pair<bool, int>> occupied;  // those on one link go in order
    for (Transfer& t : transfers) {
      if (occupied.contains({t.sending, t.peer})) continue;
      size_t moved = t.sending ? c.try_send(Connection::kPointToPoint, t.peer, t.data, t.size)
                               : c.try_receive(Connection::kPointToPoint, t.peer, t.data, t.size);
      t.data += moved, t.size -= moved;
      if (t.size) occupied.insert({t.sending, t.peer});
    }
    return occupied.empty();
  });
  for (Transfer& t : transfers) {
    if (!t.sending) Communicator::fill_with_garbage(t.data, t.size);
  }
}

// The caller blocks until the peers connect too. Only an abort from another thread ends the wait.
// Source: src/enqueue.cc, ncclPrepareTasks, on runtimeConn; src/bootstrap.cc, checkAbort.
ncclResult_t connect(const std::vector<Call>& calls) {
  auto ends = [](const Call& call) {
    int own = call.communicator->rank, peer = call.transfer.peer;
    return call.transfer.sending ? std::pair(own, peer) : std::pair(peer, own);
  };
  for (const Call& call : calls) {
    auto [from, to] = ends(call);
    Communicator& c = *call.communicator;
    std::pair link(call.transfer.peer, call.transfer.sending);
    if (call.kernel || c.connected_peers.contains(link)) continue;
    if (from != to && !c.reserve(kConnectionBytes)) return ncclUnhandledCudaError;
    c.connected_peers.insert(link);
    c.offer_connection(from, to, call.transfer.sending);
  }
  bool connected = std::all_of(calls.begin(), calls.end(), [&](const Call& call) {
    Communicator& c = *call.communicator;
    auto [from, to] = ends(call);
    Counted connecting(c.threads_connecting);
    if (!call.kernel) return c.await_connection(from, to);
    return !c.aborted && (!c.connected_algorithms.insert(call.algorithm).second || c.meet());
  });
  return connected ? ncclSuccess : ncclInternalError;
}

void launch(Communicator& c, Stream& stream, Task kernel) {
  std::lock_guard lock(c.launch_mutex);
  stream.launch([kernel, before = c.last_stream, position = c.last_position] {
    if (before) spin_until([&] { return before->has_run(position); });
    inside_collective() = true;
    kernel();
    inside_collective() = false;
  });
  c.last_stream = &stream, c.last_position = stream.position();
}

// Source: src/group.cc, groupLaunch.
ncclResult_t launch_group() {
  std::vector<Call> calls = std::exchange(grouped_calls, {});
  if (calls.empty()) return ncclSuccess;
  if (context_error()) return ncclUnhandledCudaError;
  Counted inside(calls.front().communicator->threads_inside);
  if (ncclResult_t error = connect(calls)) return error;
  for (auto call = calls.begin(); call != calls.end();) {
    Communicator& c = *call->communicator;
    Stream& stream = *call->stream;
    std::vector<Transfer> transfers;
    std::vector<Task> kernels;
    for (; call != calls.end() && call->communicator == &c; ++call) {
      call->kernel ? kernels.push_back(call->kernel) : transfers.push_back(call->transfer);
    }
    launch(c, stream, [&c, transfers, kernels] {
      for (const Task& kernel : kernels) kernel();
      run_transfers(c, transfers);
    });
  }
  return ncclSuccess;
}

ncclResult_t submit(Call call) {
  if (call.communicator->revoked) return ncclInvalidUsage;
  grouped_calls.push_back(std::move(call));
  return group_depth ? ncclSuccess : launch_group();
}

ncclResult_t collective(ncclComm_t handle, cudaStream_t stream, Algorithm algorithm, Task kernel) {
  return submit({&of(handle), &stream_of(stream), algorithm, std::move(kernel), {}});
}

ncclResult_t transfer(ncclComm_t handle, cudaStream_t stream, bool sending, int peer,
                      const void* data, size_t size) {
  if (peer < 0 || peer >= of(handle).size) return ncclInvalidArgument;
  char* bytes = static_cast<char*>(const_cast<void*>(data));
  return submit({&of(handle), &stream_of(stream), kNone, nullptr, {sending, peer, bytes, size}});
}

// Data goes round the ring from the root. Source: src/device/broadcast.h.
void broadcast(Communicator& c, const void* input, void* output, size_t size, int root) {
  char* bytes = static_cast<char*>(output);
  int next = (c.rank + 1) % c.size, previous = (c.rank + c.size - 1) % c.size;
  c.rank == root ? void(memmove(bytes, input, size)) : c.receive(previous, bytes, size);
  if (next != root) c.send(next, bytes, size);
}

// A partial result goes round the ring to the root. Source: src/device/reduce.h.
void reduce(Communicator& c, const void* input, void* output, size_t count, ncclDataType_t type,
            ncclRedOp_t op, int root) {
  int next = (c.rank + 1) % c.size, previous = (c.rank + c.size - 1) % c.size;
  size_t width = size_of(type), total = count * width;
  std::vector<char> partial(std::min(total, kLargeBytes));
  for (size_t at = 0; at < total; at += partial.size()) {
    size_t size = std::min(partial.size(), total - at);
    const char* own = static_cast<const char*>(input) + at;
    char* result = static_cast<char*>(output) + at;
    if (previous == root) {
      memcpy(partial.data(), own, size);
    } else {
      c.receive(previous, partial.data(), size);
      int divisor = c.rank == root ? c.size : 1;
      if (!c.aborted) sim::reduce(partial.data(), own, size / width, type, op, divisor);
    }
    c.rank == root ? void(memcpy(result, partial.data(), size)) : c.send(next, partial.data(), size);
    if (c.aborted) {  // a GPU would race through the rest, which is garbage too
      if (c.rank == root) Communicator::fill_with_garbage(result, total - at);
      break;
    }
  }
}

void wait_for_kernels(Communicator& c) {
  std::unique_lock lock(c.launch_mutex);
  Stream* stream = c.last_stream;
  uint64_t position = c.last_position;
  lock.unlock();
  if (stream) spin_until([&] { return stream->has_run(position); });
}

}  // namespace

extern "C" {

// Faults

// Every communicator of this process reports a network error, and moves no more data.
void simulate_network_error() {
  std::lock_guard lock(registry_mutex);
  for (Communicator* communicator : registry) communicator->async_error = ncclRemoteError;
}
// The process is killed when it next enters an init, where its peers then wait for it.
void simulate_death_in_init() { die_in_init = true; }
// The next abort ends its kernels but never returns, as while a CUDA graph holds one of them.
// Source: src/init.cc, commDestroySync, on localPersistentRefs.
void simulate_hang_in_abort() { hang_in_abort = true; }

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%x", getpid(), std::random_device()());
  return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return make(handle, id.internal, size, rank);
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return make(handle, id.internal, size, rank);
}
// Every rank of the parent takes part, whatever its colour. Source: src/init.cc, commGetSplitInfo.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* handle,
                           ncclConfig_t*) {
  Communicator& c = of(parent);
  std::vector<int64_t> colors, keys;
  *handle = nullptr;
  if (!c.meet(color, &colors) || !c.meet(key, &keys)) return ncclInternalError;
  std::string id = c.id + "." + std::to_string(++c.splits) + "." + std::to_string(color);
  int size = 0, rank = 0;
  for (int peer = 0; peer < c.size; ++peer) {
    size += colors[peer] == color;
    rank += colors[peer] == color && std::pair(keys[peer], peer) < std::pair(keys[c.rank], c.rank);
  }
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : make(handle, id, size, rank);
}
ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  wait_for_kernels(of(handle));
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  wait_for_kernels(of(handle));
  of(handle).release_memory();
  --communicators;
  return ncclSuccess;
}
// It sets the flag that the kernels poll, and then waits for them, and so for whatever is ahead of
// them on their streams. It ignores CUDA errors. Source: src/init.cc, ncclCommAbort, commReclaim.
// It frees the communicator, so no other thread may be inside. Here one that is always crashes.
// Source: docs/userguide/source/usage/communicators.rst, on fault tolerance.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle && of(handle).threads_inside) {
    fprintf(stderr, "simulated GPU: ncclCommAbort has freed a communicator that was in use\n");
    raise(SIGSEGV);
  }
  if (handle) of(handle).aborted = true;
  if (hang_in_abort.exchange(false)) spin_until([] { return false; });
  return ncclCommDestroy(handle);
}
// It sets the same flag, waits for the kernels launched so far, and clears the flag again. It frees
// nothing, and later operations are refused. Source: src/init.cc, ncclCommRevoke, commRevokeAsync;
// docs/userguide/source/api/comms.rst.
ncclResult_t ncclCommRevoke(ncclComm_t handle, int) {
  Communicator& c = of(handle);
  if (c.revoked.exchange(true)) return ncclInvalidArgument;
  c.aborted = true;
  wait_for_kernels(c);
  // It ends the proxy threads, which a thread that is connecting needs.
  spin_until([&] { return !c.threads_connecting; });
  c.aborted = false;
  cudaSetDevice(current_device());  // Source: src/group.cc, ncclGroupEndInternal, on savedDev.
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  *error = of(handle).async_error;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t handle, int* size) {
  *size = of(handle).size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  *rank = of(handle).rank;
  return ncclSuccess;
}
ncclResult_t ncclCommCuDevice(const ncclComm_t handle, int* device) {
  *device = of(handle).device;
  return ncclSuccess;
}
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** registration) {
  *registration = buffer;
  return ncclSuccess;
}
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

// Operations

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() { return --group_depth ? ncclSuccess : launch_group(); }

// The sum is always taken in rank order, so results do not depend on how tensors are bucketed.
ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  size_t size = count * size_of(type);
  Algorithm for_large = setting("NCCL_NVLS_ENABLE", 2) ? kNvls : kRing;
  return collective(handle, stream, size < kLargeBytes ? kTree : for_large, [=] {
    int root = of(handle).size - 1;
    reduce(of(handle), input, output, count, type, op, root);
    broadcast(of(handle), output, output, size, root);
  });
}
ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, stream, kRing,
                    [=] { broadcast(of(handle), input, output, count * size_of(type), root); });
}
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, handle, stream);
}
ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, stream, kRing,
                    [=] { reduce(of(handle), input, output, count, type, op, root); });
}
ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, stream, kRing, [=, size = count * size_of(type)] {
    for (int root = 0; root < of(handle).size; ++root) {
      broadcast(of(handle), input, static_cast<char*>(output) + root * size, size, root);
    }
  });
}
ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, stream, kRing, [=, size = count * size_of(type)] {
    for (int root = 0; root < of(handle).size; ++root) {
      const char* part = static_cast<const char*>(input) + root * size;
      reduce(of(handle), part, output, count, type, op, root);
    }
  });
}
ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return transfer(handle, stream, true, peer, input, count * size_of(type));
}
ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return transfer(handle, stream, false, peer, output, count * size_of(type));
}

// These are groups of sends and receives. Source: src/enqueue.cc, taskAppend.
ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t handle, cudaStream_t stream) {
  size_t size = count * size_of(type);
  ncclGroupStart();
  for (int peer = 0; peer < of(handle).size; ++peer) {
    ncclSend(static_cast<const char*>(input) + peer * size, count, type, peer, handle, stream);
    ncclRecv(static_cast<char*>(output) + peer * size, count, type, peer, handle, stream);
  }
  return ncclGroupEnd();
}
ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(input, count, type, root, handle, stream);
  for (int peer = 0; of(handle).rank == root && peer < of(handle).size; ++peer) {
    char* part = static_cast<char*>(output) + peer * count * size_of(type);
    ncclRecv(part, count, type, peer, handle, stream);
  }
  return ncclGroupEnd();
}

}  // extern "C"
