// The part of NCCL's interface that pynorm uses, declared here so that NCCL is needed only at run
// time. tests/cpp/nccl_declarations.cpp checks these declarations against nccl.h.
#pragma once

#include <climits>
#include <cstddef>
#include <string>

struct ncclComm;
struct CUstream_st;

namespace pynorm::cuda::nccl {

enum class Result { success = 0, in_progress = 7 };  // any other is an error
enum class Type { uint8 = 1, float64 = 8 };
enum class Reduction { sum = 0 };

struct UniqueId {
  char bytes[128];
};

// As of NCCL 2.17. Later versions go by `size` and `version`, and give newer fields their defaults.
struct Config {
  static constexpr int unset = INT_MIN;

  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef, version = 21700;
  int blocking = 0;  // only a non-blocking communicator is safe to abort
  int cluster_size = unset, least_blocks = unset, most_blocks = unset;
  const char* network = nullptr;
};

struct Library {
  // Takes what dlopen takes, and throws CommunicatorError unless that is a usable NCCL.
  explicit Library(const std::string& path);

  UniqueId unique_id() const;
  std::string describe(const char* action, Result error) const;

  int version = 0;  // 22700 for 2.27.0
  Result (*get_version)(int*);
  Result (*get_unique_id)(UniqueId*);
  Result (*init_rank)(ncclComm**, int size, UniqueId, int rank, Config*);
  Result (*all_gather)(const void* mine, void* all, size_t count, Type, ncclComm*, CUstream_st*);
  Result (*all_reduce)(const void* mine, void* total, size_t count, Type, Reduction, ncclComm*,
                       CUstream_st*);
  Result (*get_async_error)(ncclComm*, Result*);
  Result (*finalize)(ncclComm*);
  Result (*destroy)(ncclComm*);
  Result (*abort)(ncclComm*);
  const char* (*get_error_string)(Result);
  const char* (*get_last_error)(ncclComm*);
};

}  // namespace pynorm::cuda::nccl
