// Devices, contexts, memory and kernel launches: the rest of the CUDA runtime, and of the driver.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <unordered_map>
#include <unordered_set>

#include "device.h"

namespace sim {
namespace {

struct Allocation {
  size_t size;
  int device;  // -1 for pinned host memory
};

// Made on first use: other libraries register their kernels before this one's globals exist.
struct State {
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::map<int, size_t> used;
  std::unordered_map<const void*, const char*> kernel_names;
  std::unordered_set<const void*> loaded_kernels;
};
State& state() {
  static State* made = new State;
  return *made;
}

thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<uint64_t> contexts{0};
std::atomic<pid_t> started_in{0};

// The machine's number for each visible device. The list ends at the first invalid entry.
// Source: torch/cuda/__init__.py, _parse_visible_devices, which mirrors the driver.
std::vector<int> visible_devices() {
  std::vector<int> devices;
  int count = setting("SIMULATED_GPUS", 2);
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (int device; entries >> device && device >= 0 && device < count; entries.ignore()) {
      devices.push_back(device);
    }
  } else {
    for (int device = 0; device < count; ++device) devices.push_back(device);
  }
  return devices;
}

size_t capacity() { return size_t(setting("SIMULATED_GPU_MIB", 2048)) << 20; }

// CUDA cannot be used in a fork of a process that has started it.
// Source: torch/cuda/__init__.py, _lazy_init.
cudaError_t start() {
  pid_t starter = 0;
  if (!started_in.compare_exchange_strong(starter, getpid())) {
    return starter == getpid() ? cudaSuccess : cudaErrorInitializationError;
  }
  return cudaSuccess;
}

// torch counts the devices before it runs any operator on one.
void load_operators() {
  if (!dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD)) return;
  if (!dlopen(getenv("SIMULATED_OPERATORS"), RTLD_NOW)) {
    fprintf(stderr, "simulated GPU: %s\n", dlerror());
    abort();
  }
}

bool find_allocation(const void* pointer, Allocation& found) {
  const char* address = static_cast<const char*>(pointer);
  std::lock_guard lock(state().mutex);
  auto after = state().allocations.upper_bound(address);
  if (after == state().allocations.begin()) return false;
  found = (--after)->second;
  return address < after->first + found.size;
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  enter_driver("cudaMalloc");
  if (cudaError_t error = use_context(current_device())) return error;
  if (cudaError_t error = forbid_during_capture()) return error;
  std::lock_guard lock(state().mutex);
  if (device >= 0 && state().used[device] + size > capacity()) {
    return last_error = cudaErrorMemoryAllocation;
  }
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  state().allocations[static_cast<char*>(*pointer)] = {size, device};
  state().used[device] += size;
  return cudaSuccess;
}

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_memory;
  cudaStream_t stream;
};
thread_local LaunchConfiguration configuration;

// Loading code waits for the device's work, with the context's lock held.
// Source: https://github.com/meta-pytorch/torchcomms/pull/2334.
void load_code() {
  with_context_lock([] { synchronize_device(current_device()); });
}

// A kernel is loaded at its first launch, unless all were at the start.
// Source: CUDA Programming Guide, CUDA_MODULE_LOADING.
cudaError_t launch_function(const void* function, void** arguments, cudaStream_t handle) {
  static const bool eager = !strcmp(getenv("CUDA_MODULE_LOADING") ?: "", "EAGER");
  std::unique_lock lock(state().mutex);
  auto known = state().kernel_names.find(function);
  std::string name = known == state().kernel_names.end() ? "an unnamed kernel" : known->second;
  bool first = !eager && state().loaded_kernels.insert(function).second;
  lock.unlock();
  if (first) load_code();
  if (name.find("spin_kernel") == std::string::npos) return launch_kernel(name, handle);
  // torch.cuda._sleep spins for a number of clock cycles. The simulated clock runs at 1 GHz.
  std::chrono::nanoseconds duration(*static_cast<int64_t*>(arguments[0]));
  stream_of(handle).launch([duration] {
    auto end = std::chrono::steady_clock::now() + duration;
    spin_until([end] { return std::chrono::steady_clock::now() >= end; });
  });
  return context_error();
}

}  // namespace

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value && *value ? atol(value) : otherwise;
}

std::string machine_file(const std::string& name) {
  return std::string(getenv("SIMULATED_MACHINE")) + "/" + name;
}

bool reserve_memory(int device, int64_t bytes) {
  std::lock_guard lock(state().mutex);
  bool fits = state().used[device] + bytes <= capacity();
  if (fits) state().used[device] += bytes;
  return fits;
}

int current_device() { return device_of_thread; }

bool has_context(int device) { return contexts >> device & 1; }

cudaError_t use_context(int device) {
  if (cudaError_t error = start()) return error;
  if (!(contexts.fetch_or(1ull << device) >> device & 1)) {
    std::ofstream(machine_file("contexts"), std::ios::app)
        << std::to_string(getpid()) + " " + std::to_string(visible_devices().at(device)) + "\n";
  }
  return context_error();
}

bool& inside_operator() {
  thread_local bool inside = false;
  return inside;
}

cudaError_t launch_kernel(const std::string& name, cudaStream_t handle) {
  if (!inside_operator()) lose_context(cudaErrorNotSupported, "cannot run " + name);
  stream_of(handle).launch(nullptr);
  return context_error();
}

}  // namespace sim

using namespace sim;

extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  static std::atomic_flag loaded;
  if (!loaded.test_and_set()) load_operators();
  *count = visible_devices().size();
  return *count ? start() : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return start();
}
// Since CUDA 12 this makes the context at once. Source: CUDA Runtime API, cudaSetDevice.
cudaError_t cudaSetDevice(int device) {
  enter_driver(__func__);
  if (device < 0 || device >= int(visible_devices().size())) return cudaErrorInvalidDevice;
  device_of_thread = device;
  cudaError_t error = use_context(device);
  return error == context_error() ? cudaSuccess : error;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[0] = properties->pciBusID = 1 + visible_devices().at(device);
  properties->major = setting("SIMULATED_GPU_ARCH", 80) / 10;
  properties->minor = setting("SIMULATED_GPU_ARCH", 80) % 10;
  properties->totalGlobalMem = capacity();
  properties->multiProcessorCount = 8;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxBlocksPerMultiProcessor = 32;
  properties->regsPerMultiprocessor = properties->regsPerBlock = 65536;
  properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = 49152;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
    properties->maxThreadsDim[axis] = axis == 2 ? 64 : 1024;
  }
  return start();
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrClockRate ? 1'000'000 : 1;  // in kHz
  return start();
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return start();
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return start();
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return context_error() ? context_error() : last_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

// Memory. It is the host's, and each process may use a whole device's worth.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  enter_driver(__func__);
  cudaError_t error = use_context(current_device());
  std::lock_guard lock(state().mutex);
  *total = capacity();
  *free = capacity() - state().used[current_device()];
  return error;
}
cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, current_device());
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, -1);
}
// Freeing waits for the device's work. Source: CUDA Runtime API, cudaFree, on implicit
// synchronization.
cudaError_t cudaFree(void* pointer) {
  enter_driver(__func__);
  Allocation allocation;
  if (cudaError_t error = use_context(current_device())) return error;
  if (!find_allocation(pointer, allocation)) return pointer ? cudaErrorInvalidValue : cudaSuccess;
  synchronize_device(allocation.device < 0 ? current_device() : allocation.device);
  if (context_error()) return context_error();
  std::lock_guard lock(state().mutex);
  state().used[allocation.device] -= allocation.size;
  state().allocations.erase(static_cast<char*>(pointer));
  munmap(pointer, allocation.size);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (Allocation allocation; find_allocation(pointer, allocation)) {
    attributes->type = allocation.device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(allocation.device, 0);
  }
  return cudaSuccess;
}

// A copy from pageable memory is staged, and returns. A copy to pageable memory returns only when
// it is done. Source: CUDA Runtime API, "API synchronization behavior". Meanwhile it holds up other
// threads' calls. Source: https://github.com/acts-project/traccc/pull/1146, which saw their launches.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  if (inside_operator() && kind == cudaMemcpyDeviceToDevice) return launch_kernel("copy", handle);
  Stream& stream = stream_of(handle);
  Allocation allocation;
  if (find_allocation(from, allocation)) {
    stream.launch([=] { memmove(to, from, size); });
  } else {
    auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
    stream.launch([=] { memcpy(to, staged->data(), size); });
  }
  cudaError_t error = context_error();
  if (!find_allocation(to, allocation)) {
    with_context_lock([&] { error = cudaStreamSynchronize(handle); });
  }
  return error;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, handle);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t handle) {
  if (inside_operator()) return launch_kernel("memset", handle);
  stream_of(handle).launch([=] { memset(to, value, size); });
  return context_error();
}

// Kernels. The names with underscores are what nvcc makes of <<<...>>> (crt/host_runtime.h).

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  std::lock_guard lock(state().mutex);
  state().kernel_names[function] = name;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared_memory;
  *static_cast<cudaStream_t*>(stream) = configuration.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t handle) {
  return launch_function(kernel, arguments, handle);
}
cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t,
                             cudaStream_t handle) {
  return launch_function(function, arguments, handle);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return launch_function(function, arguments, config->stream);
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = setting("SIMULATED_GPU_ARCH", 80);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 1;
  return cudaSuccess;
}

// The driver, which torch opens by name. 0 is CUDA_SUCCESS.

int cuInit(unsigned) { return start(); }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0, *active = has_context(device);
  return 0;
}
int cuCtxGetCurrent(void** context) {
  *context = &contexts;
  return 0;
}
int cuModuleLoadData(void** module, const void*) {
  load_code();
  *module = &contexts;
  return 0;
}
int cuModuleGetFunction(void** function, void* module, const char*) {
  *function = module;
  return 0;
}
int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   cudaStream_t handle, void**, void**) {
  return launch_kernel("a kernel that was compiled at run time", handle);
}

}  // extern "C"
