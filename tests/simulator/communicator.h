// A communicator: the links between its ranks, in a file that all their processes map.
// Paths in this file and in nccl.cpp are in NCCL 2.30's source tree.
#pragma once

#include <nccl.h>

#include <mutex>
#include <set>

#include "device.h"

namespace sim {

constexpr int kMaxRanks = 8;

// Collectives and point-to-point transfers use separate connections (connIndex, src/enqueue.cc).
enum class Connection { kCollective, kPointToPoint };

// Whether the calling thread is running one of NCCL's kernels.
bool& inside_collective();

class Communicator {
 public:
  // Blocks until every rank has come, and nothing can end that wait: a blocking communicator has
  // no handle to abort until it is made. Source: docs/userguide/source/usage/communicators.rst.
  Communicator(const std::string& id, int size, int rank);

  // Blocks the calling thread until every rank has made the same call, or this one is aborted.
  // `numbers` gets what each rank gave as `number`.
  bool meet(int64_t number = 0, std::vector<int64_t>* numbers = nullptr);
  // A first send and the matching first receive block their callers until both have been made.
  // Source: src/transport.cc, ncclTransportP2pSetup, from src/group.cc, ncclP2PPreconnectFunc.
  void offer_connection(int from, int to, bool sending);
  bool await_connection(int from, int to);

  // Move as many bytes as the link has room or data for, and return how many. A link carries plain
  // bytes, so a sender may finish alone, and a mismatch hangs or gives wrong data.
  // Source: src/device/prims_simple.h; docs/userguide/source/usage/collectives.rst.
  size_t try_send(Connection, int peer, const char* data, size_t size);
  size_t try_receive(Connection, int peer, char* data, size_t size);
  // Repeats `step` until it returns true. Returns false if this rank aborts first.
  bool poll(const std::function<bool()>& step);

  // After an abort a kernel skips its waits and goes on. It reads garbage, and passes it to its
  // peers. Source: src/device/primitives.h, checkAbort.
  void send(int peer, const char* data, size_t size);
  void receive(int peer, char* data, size_t size);
  static void fill_with_garbage(char* data, size_t size);

  // Takes memory on the device, outside torch's cache, until `release_memory`.
  bool reserve(int64_t bytes);
  void release_memory();

  const std::string id;
  const int size, rank, device;
  std::atomic<bool> aborted{false}, revoked{false};
  // While it is set no data moves, and the kernels spin on. Source: src/proxy.cc, asyncResult.
  std::atomic<ncclResult_t> async_error{ncclSuccess};
  std::set<int> connected_algorithms;
  std::set<std::pair<int, bool>> connected_peers;  // and whether that is for sending
  int splits = 0;
  // The threads that are inside a call on it, and those of them that wait for a connection.
  std::atomic<int> threads_inside{0}, threads_connecting{0};

  // A communicator's kernels run one after another, whichever streams they are on.
  // Source: src/enqueue.cc, ncclLaunchPrepare and ncclLaunchFinish, on deviceStream.
  std::mutex launch_mutex;
  Stream* last_stream = nullptr;
  uint64_t last_position = 0;

 private:
  struct Shared;
  void announce();

  Shared* shared_;
  uint64_t meetings_ = 0;
  std::atomic<int64_t> reserved_{0};
};

}  // namespace sim
