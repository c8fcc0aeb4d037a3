#include "communicator.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <cstdio>
#include <cstring>

namespace sim {
namespace {

constexpr size_t kLinkBytes = 1 << 22;  // DEFAULT_BUFFSIZE in src/init.cc
constexpr std::chrono::milliseconds kStuckAfter{250};

struct Link {
  std::atomic<uint64_t> written, read;
  std::atomic<bool> sender_connected, receiver_connected;
  char ring[kLinkBytes];
};

}  // namespace

bool& inside_collective() {
  thread_local bool inside = false;
  return inside;
}

// A new file holds zeros, which is every member's first value.
struct Communicator::Shared {
  std::atomic<uint32_t> changes;  // a futex
  std::atomic<uint64_t> meetings[kMaxRanks];
  std::atomic<int64_t> numbers[2][kMaxRanks];
  Link links[2][kMaxRanks][kMaxRanks];

  Link& link(Connection connection, int from, int to) { return links[int(connection)][from][to]; }
};

Communicator::Communicator(const std::string& id, int size, int rank)
    : id(id), size(size), rank(rank), device(current_device()) {
  std::string path = machine_file("communicator-" + id);
  int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (size > kMaxRanks || file < 0 || ftruncate(file, sizeof(Shared))) {
    perror(path.c_str());
    abort();
  }
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  shared_ = static_cast<Shared*>(memory);
  close(file);
  meet();
  unlink(path.c_str());
}

bool Communicator::reserve(int64_t bytes) {
  bool fits = reserve_memory(device, bytes);
  if (fits) reserved_ += bytes;
  return fits;
}

void Communicator::release_memory() {
  reserve_memory(device, -reserved_.exchange(0));
  mmap(shared_, sizeof(Shared), PROT_READ | PROT_WRITE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
}

void Communicator::announce() {
  ++shared_->changes;
  syscall(SYS_futex, &shared_->changes, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Nothing tells a rank that a peer on the same machine has died, so it polls for ever.
// Source: src/transport/p2p.cc and shm.cc, which have no check that the peer lives.
bool Communicator::poll(const std::function<bool()>& step) {
  auto stuck_at = std::chrono::steady_clock::now() + kStuckAfter;
  bool done = false, stuck = false;
  for (timespec nap{0, 5'000'000};;) {
    uint32_t seen = shared_->changes;
    if (aborted || context_error() || (done = step())) break;
    if (!stuck && inside_collective() && std::chrono::steady_clock::now() > stuck_at) {
      stuck = true, ++stuck_collectives;
    }
    syscall(SYS_futex, &shared_->changes, FUTEX_WAIT, seen, &nap, nullptr, 0);
  }
  stuck_collectives -= stuck;
  return done;
}

bool Communicator::meet(int64_t number, std::vector<int64_t>* numbers) {
  uint64_t meeting = ++meetings_;
  auto& given = shared_->numbers[meeting % 2];
  given[rank] = number;
  shared_->meetings[rank] = meeting;
  announce();
  bool met = poll([&] {
    return std::all_of(shared_->meetings, shared_->meetings + size,
                       [&](uint64_t theirs) { return theirs >= meeting; });
  });
  if (numbers) numbers->assign(given, given + size);
  return met;
}

void Communicator::offer_connection(int from, int to, bool sending) {
  Link& link = shared_->link(Connection::kPointToPoint, from, to);
  if (!(sending ? link.sender_connected : link.receiver_connected).exchange(true)) announce();
}

bool Communicator::await_connection(int from, int to) {
  Link& link = shared_->link(Connection::kPointToPoint, from, to);
  return poll([&] { return link.sender_connected && link.receiver_connected; });
}

size_t Communicator::try_send(Connection connection, int peer, const char* data, size_t size) {
  Link& link = shared_->link(connection, rank, peer);
  size_t moved = 0;
  while (!async_error) {
    size_t at = link.written % kLinkBytes, room = kLinkBytes - (link.written - link.read);
    size_t count = std::min({size - moved, room, kLinkBytes - at});
    if (!count) break;
    memcpy(link.ring + at, data + moved, count);
    link.written += count, moved += count;
  }
  if (moved) announce();
  return moved;
}

size_t Communicator::try_receive(Connection connection, int peer, char* data, size_t size) {
  Link& link = shared_->link(connection, peer, rank);
  size_t moved = 0;
  while (!async_error) {
    size_t at = link.read % kLinkBytes, waiting = link.written - link.read;
    size_t count = std::min({size - moved, waiting, kLinkBytes - at});
    if (!count) break;
    memcpy(data + moved, link.ring + at, count);
    link.read += count, moved += count;
  }
  if (moved) announce();
  return moved;
}

void Communicator::send(int peer, const char* data, size_t size) {
  size_t done = 0;
  auto step = [&] {
    return (done += try_send(Connection::kCollective, peer, data + done, size - done)) == size;
  };
  if (!poll(step) && !context_error()) step();
}

void Communicator::receive(int peer, char* data, size_t size) {
  size_t done = 0;
  poll([&] {
    return (done += try_receive(Connection::kCollective, peer, data + done, size - done)) == size;
  });
  fill_with_garbage(data + done, size - done);
}

// All ones is a NaN in each floating-point type, so garbage cannot pass for a result.
void Communicator::fill_with_garbage(char* data, size_t size) { memset(data, 0xff, size); }

}  // namespace sim
