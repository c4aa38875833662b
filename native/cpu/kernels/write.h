// Writing the rows of a tile.
#pragma once

#include "read.h"

namespace pynorm::cpu::PYNORM_ISA {

inline int64_t offset_in_line(const char* address) {
  return reinterpret_cast<uintptr_t>(address) % kCacheLine;
}

inline bool is_whole_lines(const Operand& out, int64_t width) {
  const int64_t bytes = width * size_of(out.dtype);
  return (offset_in_line(out.data) | out.depth_stride | out.row_stride | bytes) % kCacheLine == 0;
}

// Streaming stores pay only on whole cache lines. What does not start and end on one is
// gathered here, at the offset within a line that they have in memory.
class LineBuffer {
 public:
  static constexpr int64_t kMaxAppend = 1536;

  // Where to put the bytes that belong at `target`.
  char* append(char* target, int64_t bytes) {
    if (target != next_ || end_ + bytes > 2 * kMaxAppend) make_room(target);
    next_ += bytes;
    end_ += bytes;
    return lines_ + end_ - bytes;
  }

  void finish() {
    if (next_) make_room(nullptr);
  }

 private:
  void make_room(char* target) {
    auto in_memory = [&](int64_t offset) { return next_ - (end_ - offset); };
    auto copy_until = [&](int64_t stop) {
      if (stop > begin_) memcpy(in_memory(begin_), lines_ + begin_, stop - begin_);
      begin_ = stop;
    };
    if (begin_ % kCacheLine) copy_until(smaller(kCacheLine, end_));
    for (; begin_ < end_ / kCacheLine * kCacheLine; begin_ += kVectorBytes) {
      store_streaming(in_memory(begin_), load<Floats>(lines_ + begin_, Full{}));
    }
    if (target == next_) {
      memcpy(lines_, lines_ + begin_, kCacheLine);
      end_ -= begin_;
      begin_ = 0;
    } else {
      copy_until(end_);
      begin_ = end_ = offset_in_line(target);
      next_ = target;
    }
  }

  alignas(kCacheLine) char lines_[2 * kMaxAppend + kCacheLine];
  int64_t begin_ = 0, end_ = 0;
  char* next_ = nullptr;
};

// Some rows and columns of a tile, and where to store them.
struct Patch {
  int64_t depth, top, bottom, left, right;
  char* to;
  int64_t stride;
  bool streaming;
};

// Hands out a tile's output in patches, which keeps what caches want out of the kernels' loops.
class Patches {
 public:
  Patches(const Tile& tile, const Output& out)
      : out_(out),
        size_(size_of(out_.dtype)),
        depth_(tile.depth),
        rows_(tile.rows),
        width_(tile.width),
        pauses_(tile.recent_dweight) {
    // Wide rows that share a weight go a strip at a time, which keeps that part of it in cache.
    strip_ = tile.weight.data && !tile.across && rows_ > 1 && width_ > 1536 ? 1024 : width_;
    rows_adjoin_ = out_.row_stride == strip_ * size_;
    streams_ = out.streaming && is_whole_lines(out_, width_);
    buffers_ =
        out.streaming && !streams_ && (rows_adjoin_ ? rows_ : 1) * width_ * size_ >= kShortRow;
  }

  // The next patch, once the last has been stored; false after the end.
  [[gnu::noinline]] bool next(Patch& patch) {
    if (at_depth_ == depth_) return buffer_.finish(), false;
    const int64_t strip_end = smaller(strip_begin_ + strip_, width_);
    patch = {at_depth_,       at_row_,   rows_,
             at_column_,      strip_end, row_start(out_, at_depth_, at_row_) + at_column_ * size_,
             out_.row_stride, streams_};
    if (pauses_) patch.bottom = smaller(rows_, (at_row_ / kMostRecentRows + 1) * kMostRecentRows);
    if (buffers_) cut_at_lines(patch);

    at_column_ = patch.right;
    if (at_column_ < strip_end) return true;
    at_row_ = patch.bottom < rows_ ? patch.bottom : 0;
    if (at_row_ == 0) strip_begin_ = strip_end < width_ ? strip_end : 0;
    if (at_row_ == 0 && strip_begin_ == 0) ++at_depth_;
    at_column_ = strip_begin_;
    return true;
  }

 private:
  static constexpr int64_t kShortRow = 8 * kCacheLine;

  // Short rows go through the buffer. A long one needs it only for its head and its tail.
  void cut_at_lines(Patch& patch) {
    const int64_t bytes = (patch.right - patch.left) * size_;
    if (patch.left == strip_begin_ && (!rows_adjoin_ || patch.top == 0)) {
      // The lines at the ends of a run are stored the usual way, and a miss would stall the rest.
      const int64_t next_run = rows_adjoin_ ? out_.depth_stride : out_.row_stride;
      prefetch(patch.to, next_run);
      prefetch(patch.to, next_run + (rows_adjoin_ ? rows_ : 1) * bytes - 1);
    }
    const int64_t limit = patch.bottom;
    patch.bottom = patch.top + 1;
    if (bytes <= kShortRow) {
      if (rows_adjoin_ && patch.left == 0) {
        patch.bottom = smaller(limit, patch.top + LineBuffer::kMaxAppend / bytes);
      }
    } else if (offset_in_line(patch.to) != 0) {
      patch.right = patch.left + (kCacheLine - offset_in_line(patch.to)) / size_;
    } else {
      patch.right -= bytes % kCacheLine / size_;
      patch.streaming = true;
      return;
    }
    patch.to =
        buffer_.append(patch.to, (patch.bottom - patch.top) * (patch.right - patch.left) * size_);
  }

  Operand out_;
  int64_t size_, depth_, rows_, width_, strip_;
  bool pauses_;  // after every kMostRecentRows
  bool rows_adjoin_, streams_, buffers_;
  int64_t at_depth_ = 0, strip_begin_ = 0, at_row_ = 0, at_column_ = 0;
  LineBuffer buffer_;
};

// A function of (column, values, lanes) that writes one row of an output beside the main one. It
// has no line buffer, so it streams only what lies well.
template <class Format>
auto write_row(const Output& out, int64_t depth, int64_t row) {
  return [&out, start = row_start(out, depth, row)](int64_t i, auto v, auto lanes) {
    const int64_t size = size_of_float(Format::dtype(out.dtype));
    char* address = start + i * size;
    if (Format::kFused && out.accumulate) v = v + Format::read(address, out.dtype, lanes);
    const bool streaming = Format::kFused && vector_count(lanes) > 1 && out.streaming &&
                           offset_in_line(address) % kVectorBytes == 0;
    Format::write(address, out.dtype, v, lanes, streaming);
  };
}

// Writes a kernel's main output. `row(depth, index)` gives a function of (column, lanes) with a
// row's values, which a fused kernel also calls if `out` is not wanted. done(patch) follows each.
template <class Format, class Rows, class Done = void (*)(const Patch&)>
void write_rows(
    const Tile& tile, const Output& out, const Rows& row, Done done = [](const Patch&) {}) {
  constexpr int kOne = kLanes<typename Format::Real>, kFewVectors = 6;
  const DType dtype = Format::dtype(out.dtype);
  const bool in_place =
      tile.reads(out) || (Format::kFused && (tile.reads(tile.dx_copy) || tile.reads(tile.dgate) ||
                                             tile.reads(tile.dskip)));
  Patches patches(tile, out);
  for (Patch next; patches.next(next);) {
    Patch patch = next;
    const int64_t width = patch.right - patch.left;
    const int rest = static_cast<int>(width % kOne);
    auto for_each_row = [&](auto walk) {
      char* to = patch.to;
      for (int64_t r = patch.top; r < patch.bottom; ++r, to += patch.stride) {
        auto value = row(patch.depth, r);
        walk([&](int64_t i, auto lanes, bool streaming = false) {
          char* address = to + i * size_of_float(dtype);
          prefetch_lines<Format>(address, size_of_float(dtype), out.ahead, lanes);
          auto v = value(patch.left + i, lanes);
          if (!Format::kFused || out.data) Format::write(address, dtype, v, lanes, streaming);
        });
      }
    };
    // Writing some values twice is faster than writing part of a vector, if they come out the same.
    const bool overlaps = rest && width > kOne && !in_place;
    if (!Format::kFused && !rest && width <= kFewVectors * kOne) {  // too short to repay two loops
      for_each_row([&](auto write) {
        for (int64_t i = 0; i < width; i += kOne) write(i, Full{}, patch.streaming);
      });
    } else if (width >= kOne) {
      for_each_row([&](auto write) {
        for_each_whole<Format>(0, width,
                               [&](int64_t i, auto lanes) { write(i, lanes, patch.streaming); });
        if (overlaps) write(width - kOne, Overlapping{{}, rest});
      });
    }
    if (rest && !overlaps) for_each_row([&](auto write) { write(width - rest, rest); });
    done(patch);
  }
}

}  // namespace pynorm::cpu::PYNORM_ISA
