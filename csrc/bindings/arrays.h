// What the bindings share: checked NumPy arrays, and running without the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <thread>

#include "runtime/check.h"
#include "runtime/thread_pool.h"

namespace kt {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class T>
const T* aligned_data(const Array<T>& array) {
  const void* data = array.py::array::data();
  check(reinterpret_cast<uintptr_t>(data) % alignof(T) == 0, "an array is not aligned");
  return static_cast<const T*>(data);
}

// Indices are copied: another thread could change them between their check and their use.
template <class T>
std::vector<T> copy_of(const Array<T>& array) {
  const T* data = aligned_data(array);
  return {data, data + array.size()};
}

template <class T>
std::vector<T> copy_of(const std::optional<Array<T>>& array) {
  return array ? copy_of(*array) : std::vector<T>{};
}

class ReleasedGil {
 public:
  ReleasedGil() { release(); }
  ~ReleasedGil() { take(); }
  ReleasedGil(const ReleasedGil&) = delete;

  static bool a_signal_handler_raises() {
    take();
    const bool has_raised = PyErr_CheckSignals() != 0;
    release();
    return has_raised;
  }

 private:
  static void release() { state_ = PyEval_SaveThread(); }

  // While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack, which would abort the
  // process at a destructor. So the thread sleeps until the process is gone, as it does by itself from Python 3.14.
  static void take() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

  static inline thread_local PyThreadState* state_ = nullptr;
};

// Python's signal handlers still run, and what they raise, such as KeyboardInterrupt, ends the work.
template <class Work>
void without_gil(const Work& work) {
  try {
    const ReleasedGil released;
    const InterruptCheck interrupts(ReleasedGil::a_signal_handler_raises);
    work();
  } catch (const Interrupted&) {
    throw py::error_already_set();
  }
}

void bind_handoff(py::module_& module);
void bind_program(py::module_& module);

}  // namespace kt
