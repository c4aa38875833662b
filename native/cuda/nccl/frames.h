// The messages of synchronized batch norm on a GPU. pynorm/distributed/_frames.py explains frames;
// here they are made and checked on the stream, so the host never waits. No CUDA header is needed.
#pragma once

#include <optional>

#include "pynorm.h"

namespace pynorm::cuda {

struct FrameHeader {
  static constexpr int word_count = 8;
  uint64_t words[word_count];
};

struct Disagreement {
  int rank;  // whose header is `theirs`
  FrameHeader mine, theirs;
};

// A handle to mapped host memory. Kernels record there any disagreement between ranks, and how far
// the collectives have got. The host records there that the collectives were aborted, so that their
// data is invalid.
class Alarm {
 public:
  Alarm() = default;
  Alarm(int ranks, int device);

  void mark_aborted() const { memory->aborted = true; }
  std::optional<Disagreement> disagreement() const;

  // Collectives are numbered from 1. This queues a kernel that notes the end of one.
  void mark_finished(uint64_t number, const Context&) const;
  // Makes no CUDA call.
  uint64_t last_finished() const;

  struct Report {
    volatile bool filed;
    FrameHeader mine, theirs;
  };
  struct Memory {
    volatile bool aborted, disagreed;
    Report* reports;                 // one for each rank, so that blocks need no atomics
    volatile uint64_t finished[64];  // a ring, as marks on different streams may pass each other
  };
  Memory* memory = nullptr;
  int ranks = 0;
};

// One exchange: `count` values from each rank, in frames with room for `capacity`.
struct FramedExchange {
  FrameHeader header;
  const double* mine;
  double* all;
  int64_t count, capacity;
  Alarm alarm;

  size_t frame_bytes() const { return sizeof header + capacity * sizeof(double); }

  // Writes this rank's frame.
  void pack(void* frame, const Context&) const;
  // Fills `all` from every rank's frame, with NaN for a rank in another layer or after an abort.
  void unpack(const void* frames, const Context&) const;
};

// For exchanges that go through the host. A download waits for the stream.
void download(const void* from, void* to, size_t bytes, const Context&);
void upload(const void* from, void* to, size_t bytes, const Context&);

}  // namespace pynorm::cuda
