// What makes one thread's CUDA call wait for another's, and the record of those that hold the GIL.
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <set>

#include "device.h"

// Python's C API. The symbols are null in a process that is not Python.
#define PYTHON extern "C" __attribute__((weak))
PYTHON int Py_IsInitialized();
PYTHON int PyGILState_Check();
PYTHON void* PyEval_GetFrame();
PYTHON void* PyFrame_GetBack(void*);
PYTHON void* PyFrame_GetCode(void*);
PYTHON int PyFrame_GetLineNumber(void*);
PYTHON void* PyObject_GetAttrString(void*, const char*);
PYTHON const char* PyUnicode_AsUTF8(void*);
PYTHON void Py_DecRef(void*);

namespace sim {
namespace {

std::atomic<pid_t> holder{0};  // the thread that has the context's lock

// The innermost line of Python, apart from torch's thin wrappers of CUDA's calls.
std::string calling_line() {
  for (void* frame = PyEval_GetFrame(); frame;) {
    void* code = PyFrame_GetCode(frame);
    void* name = PyObject_GetAttrString(code, "co_filename");
    const char* text = name ? PyUnicode_AsUTF8(name) : nullptr;
    std::string file = text ? text : "";
    Py_DecRef(name), Py_DecRef(code);
    if (file.find("/torch/cuda/") == file.npos && file.find("/torch/accelerator/") == file.npos) {
      return file + ":" + std::to_string(PyFrame_GetLineNumber(frame));
    }
    Py_DecRef(frame = PyFrame_GetBack(frame));  // the thread's stack keeps it alive
  }
  return "";
}

void note_if_the_gil_is_held(const char* call) {
  if (!communicators || !Py_IsInitialized || !Py_IsInitialized() || !PyGILState_Check()) return;
  static auto& noted = *new std::set<std::string>;  // the GIL guards it
  std::string line = std::string(call) + " " + calling_line() + "\n";
  if (noted.insert(line).second) std::ofstream(machine_file("gil"), std::ios::app) << line;
}

}  // namespace

std::atomic<int> communicators{0}, stuck_collectives{0};

void enter_driver(const char* call) {
  note_if_the_gil_is_held(call);
  spin_until([] {
    pid_t thread = holder;
    if (thread) return thread == gettid();
    return !stuck_collectives || !setting("SIMULATED_BLOCKING", 0);
  });
}

void with_context_lock(const std::function<void()>& wait) {
  bool mine = false;
  spin_until([&] {
    pid_t nobody = 0;
    return mine = mine || holder.compare_exchange_strong(nobody, gettid());
  });
  wait();
  if (mine) holder = 0;
}

}  // namespace sim
