// The C++ that Cython cannot write: exceptions in both directions, and virtual callbacks.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "dlpack.h"
#include "pynorm.h"

namespace pynorm::bridge {

// Unwinds the core after a callback has set a Python exception.
struct PythonError {};

// An array library's own out-of-memory message.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Once Python is shutting down, it ends a daemon thread that asks for the GIL by unwinding its
// stack. Catching that, as the binding's handlers would, aborts the process; so the thread waits
// here for the exit instead. Nothing else unwinds out of a callback.
template <class Callback>
auto call_python(Callback callback) {
  try {
    return callback();
  } catch (...) {
    for (;;) pause();
  }
}

inline void set_communicator_error(const char* message) {
  PyObject* module = PyImport_ImportModule("pynorm.distributed");
  PyObject* type = module ? PyObject_GetAttrString(module, "CommunicatorError") : nullptr;
  if (type) PyErr_SetString(type, message);
  Py_XDECREF(type);
  Py_XDECREF(module);
}

// Sets the Python exception for the C++ one that is being handled.
inline void translate() {
  try {
    throw;
  } catch (const PythonError&) {
  } catch (const CommunicatorError& error) {
    set_communicator_error(error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const OutOfMemory& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "pynorm is out of memory. It could not allocate scratch");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

// Takes memory from a library through DLPack's table, with no Python, and holds it while it lives.
// Each request gets a block of its own size, so that memcheck sees an overrun.
class ExchangeAllocator final : public Allocator {
 public:
  ~ExchangeAllocator() override {
    for (dlpack::VersionedTensor* block : blocks_) {
      if (block && block->deleter) block->deleter(block);
    }
  }

  void open(const dlpack::ExchangeApi* api, int device_type, int device) {
    api_ = api, device_type_ = device_type, device_ = device;
  }

  void* allocate(size_t bytes) override {
    if (bytes > INT64_MAX) throw std::bad_alloc();
    int64_t size = bytes;
    dlpack::Tensor wanted{nullptr, device_type_, device_, 1, dlpack::kUInt, 8,
                          1,       &size,        nullptr, 0};
    std::string cause;
    auto report = [](void* text, const char*, const char* message) {
      *static_cast<std::string*>(text) = message;
    };
    dlpack::VersionedTensor*& made = blocks_.emplace_back();
    if (api_->allocate(&wanted, &made, &cause, report) != 0) {
      cause.resize(std::min(cause.size(), cause.find('\n')));  // PyTorch appends a stack trace
      if (cause.find("out of memory") != cause.npos) throw OutOfMemory(cause);
      throw std::runtime_error(cause);
    }
    return static_cast<char*>(made->tensor.data) + made->tensor.byte_offset;
  }
  void release(void*) noexcept override {}

 private:
  const dlpack::ExchangeApi* api_ = nullptr;
  int device_type_ = 0, device_ = 0;
  std::vector<dlpack::VersionedTensor*> blocks_;
};

// Takes memory from a callback that returns null on failure. Its owner frees it after the call.
struct CallbackAllocator final : Allocator {
  void* allocate(size_t bytes) override {
    void* block = call_python([&] { return callback(owner, bytes); });
    if (!block) throw PythonError();
    return block;
  }
  void release(void*) noexcept override {}

  void* (*callback)(void* owner, size_t bytes) = nullptr;
  void* owner = nullptr;
};

// Gathers through a callback that returns -1 on failure.
struct CallbackExchange final : Exchange {
  int size() const override { return ranks; }
  void all_gather(const double* mine, double* all, int64_t count, const Context& context) override {
    if (call_python([&] { return callback(owner, mine, all, count, ranks, &context); }) < 0)
      throw PythonError();
  }

  int (*callback)(void* owner, const double*, double*, int64_t, int, const Context*) = nullptr;
  void* owner = nullptr;
  int ranks = 1;
};

}  // namespace pynorm::bridge
