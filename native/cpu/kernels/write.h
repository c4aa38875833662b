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

// Streaming stores are fast only on whole cache lines. Output that does not start and end on a line
// is gathered here first, at the same offset within a line as it has in memory.
class LineBuffer {
 public:
  static constexpr int64_t kMaxAppend = 2048;

  // Where to put the bytes that belong at `target`.
  char* append(char* target, int64_t bytes) {
    if (target != next_ || end_ + bytes > 2 * kMaxAppend) make_room(target);
    next_ += bytes;
    end_ += bytes;
    return lines_ + end_ - bytes;
  }

  ~LineBuffer() {
    if (next_) make_room(nullptr);
  }

 private:
  [[gnu::noinline]] void make_room(char* target) {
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
  bool overlaps = false;  // the last vector overlaps the one before, to avoid a partial vector
};

// Hands out a tile's output in patches, which keeps cache blocking and streaming stores out of the
// kernels' loops.
class Patches {
 public:
  Patches(const Tile& tile, const Output& out, LineBuffer& buffer)
      : out_(out),
        size_(size_of(out_.dtype)),
        depth_(tile.depth),
        rows_(tile.rows),
        width_(tile.width),
        buffer_(buffer) {
    // Wide rows that share a weight go a strip at a time, which keeps that part of it in cache.
    strip_ = tile.weight.data && !tile.across && rows_ > 1 && width_ > kWideRow ? 1024 : width_;
    rows_adjoin_ = out_.row_stride == strip_ * size_;
    streams_ = out.streaming && is_whole_lines(out_, width_);
    buffers_ =
        out.streaming && !streams_ && (rows_adjoin_ ? rows_ : 1) * width_ * size_ >= kShortRun;
  }

  template <class Write>
  void for_each(int64_t top, int64_t bottom, Write write) const {
    for (int64_t depth = 0; depth < depth_; ++depth) {
      for (int64_t left = 0; left < width_; left += strip_) {
        const int64_t right = smaller(left + strip_, width_);
        for (int64_t row = top, column = left; row < bottom;) {
          Patch patch{depth,           row,     bottom,
                      column,          right,   row_start(out_, {depth, row}) + column * size_,
                      out_.row_stride, streams_};
          if (buffers_) cut_at_lines(patch, column == left);
          write(patch);
          column = patch.right < right ? patch.right : left;
          if (column == left) row = patch.bottom;
        }
      }
    }
  }

 private:
  static constexpr int64_t kShortRow = LineBuffer::kMaxAppend, kShortRun = 8 * kCacheLine;

  // Short rows go through the buffer. A long one needs it only for its head and its tail.
  void cut_at_lines(Patch& patch, bool starts_row) const {
    const int64_t bytes = (patch.right - patch.left) * size_;
    if (starts_row && (!rows_adjoin_ || patch.top == 0)) {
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
  bool rows_adjoin_, streams_, buffers_;
  LineBuffer& buffer_;
};

// A function of (column, values, lanes) that writes one row of an output beside the main one. It
// has no line buffer, so it streams only aligned bundles.
template <class Format>
auto write_row(const Output& out, Row row) {
  return [&out, start = row_start(out, row)](int64_t i, auto v, auto lanes) {
    const int64_t size = size_of_float(Format::dtype(out.dtype));
    char* address = start + i * size;
    if (Format::kFused && out.accumulate) v = v + Format::read(address, out.dtype, lanes);
    const bool streaming = Format::kFused && vector_count(lanes) > 1 && out.streaming &&
                           offset_in_line(address) % kVectorBytes == 0;
    Format::write(address, out.dtype, v, lanes, streaming);
  };
}

// Writes part of a kernel's main output. `formula(tile)` gives a function of (depth, index), which
// returns a function of (column, lanes) for that row's values. A fused kernel calls that even if
// the output is not wanted. This is kept out of line for the reasons in sums.h.
template <class Format, class Formula>
[[gnu::flatten, gnu::noinline]] void write_patch(const Tile& shared, const Output& out,
                                                 const Patch& given, Formula formula) {
  constexpr int kOne = kLanes<typename Format::Real>;
  Tile tile = shared;
  Patch patch = given;
  auto row = formula(tile);
  const DType dtype = Format::dtype(out.dtype);
  const int64_t size = size_of_float(dtype), ahead = out.ahead;
  const bool is_wanted = !Format::kFused || out.data, prefetches = tile.prefetches;
  const int rest = static_cast<int>((patch.right - patch.left) % kOne);
  char* to = patch.to - patch.left * size;
  for (int64_t r = patch.top; r < patch.bottom; ++r, to += patch.stride) {
    auto value = row(patch.depth, r);
    auto write = [&](int64_t i, auto lanes, bool streaming) {
      auto v = value(i, lanes);
      if (!is_wanted) return;
      if (streaming) return Format::write(to + i * size, dtype, v, lanes, true);
      if (prefetches) prefetch_lines<Format>(to + i * size, size, ahead, lanes);
      Format::write(to + i * size, dtype, v, lanes, false);
    };
    for_each_whole<Format>(patch.left, patch.right,
                           [&](int64_t i, auto lanes) { write(i, lanes, patch.streaming); });
    if (!rest) continue;
    patch.overlaps ? write(patch.right - kOne, Overlapping{{}, rest}, false)
                   : write(patch.right - rest, rest, false);
  }
}

// Writes a kernel's main output, some rows at a time.
template <class Format>
class RowWriter {
 public:
  // With `once`, no value may be computed twice.
  RowWriter(const Tile& tile, const Output& out, LineBuffer& buffer, bool once = false)
      : tile_(tile),
        out_(out),
        patches_(tile, out, buffer),
        once_(once || tile.reads(out) ||
              (Format::kFused &&
               (tile.reads(tile.dx_copy) || tile.reads(tile.dgate) || tile.reads(tile.dskip)))) {}

  template <class Formula>
  void write(int64_t top, int64_t bottom, Formula formula) const {
    patches_.for_each(top, bottom, [&](Patch& patch) {
      patch.overlaps = !once_ && patch.right - patch.left > kLanes<typename Format::Real>;
      write_patch<Format>(tile_, out_, patch, formula);
    });
  }

 private:
  const Tile& tile_;
  const Output& out_;
  Patches patches_;
  bool once_;
};

}  // namespace pynorm::cpu::PYNORM_ISA
