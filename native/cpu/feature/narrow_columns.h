// Columns too few to fill a vector are transposed into rows, in a buffer per thread.
#pragma once

#include "backend.h"
#include "cpu/runtime/tile.h"

namespace pynorm::cpu {

class NarrowColumns {
 public:
  static bool suits(const FeatureShape& shape) { return !shape.rows && shape.inner < 7; }
  static constexpr int64_t kMostValues = 4096;  // of a tile
  static constexpr int kCopies = kInputCount + kOutputCount;

  NarrowColumns(const FeatureShape& shape, int threads, Workspace& workspace)
      : copies_(workspace.take<Copy>(suits(shape) * threads * kCopies)) {
    for (int i = 0; copies_ && i < threads * kCopies; ++i) copies_[i].source = nullptr;
  }

  // Runs an operation on a feature norm's tile, whatever its shape.
  void run(Operation operation, Tile& tile, int thread) const {
    if (!copies_) return cpu::run(operation, tile);
    Copy* copy = copies_ + thread * kCopies;
    if (operation == kAdd) {
      copy->source = nullptr;  // drops the cached x: the new total may have the same address
      return cpu::run(operation, tile);
    }
    Tile turned = tile;
    turned.across = false, turned.depth = 1;
    turned.rows = tile.depth * tile.width, turned.width = tile.rows;
    auto turn = [&](Operand& operand, bool is_read, bool is_output) {
      Copy& own = *copy++;
      if (!operand.data) return;
      // The passes over one tile follow each other, so an input has often been transposed already.
      if (is_read && !own.holds(tile, operand)) {
        move(tile, operand, own, true);
        own.source = operand.data, own.depth = tile.depth, own.rows = tile.rows;
      }
      // While the kernel computes, it prefetches where its result goes and the next tile's input.
      const int64_t span =
          tile.depth > 1 ? tile.depth * operand.depth_stride : tile.rows * operand.row_stride;
      const intptr_t ahead = reinterpret_cast<intptr_t>(operand.data) + (is_output ? 0 : span) -
                             reinterpret_cast<intptr_t>(own.values);
      operand = {own.values, operand.dtype, 0, tile.rows * size_of(operand.dtype), ahead};
    };
    for (Operand* input : turned.inputs()) turn(*input, true, false);
    for (Output* out : turned.outputs()) turn(*out, out->accumulate, true), out->streaming = false;
    cpu::run(operation, turned);
    copy -= kOutputCount;
    for (Output* out : tile.outputs()) move(tile, *out, *copy++, false);
  }

 private:
  struct Copy {
    // Tiles of a broadcast array start at the same address, and may differ in size.
    bool holds(const Tile& tile, const Operand& operand) const {
      return source == operand.data && depth == tile.depth && rows == tile.rows;
    }

    alignas(kCacheLine) char values[kMostValues * sizeof(double)];
    const char* source;
    int64_t depth, rows;
  };

  static void move(const Tile& tile, const Operand& operand, Copy& copy, bool inwards) {
    const int64_t size = size_of(operand.dtype), row_bytes = tile.rows * size;
    for (int64_t depth = 0; operand.data && depth < tile.depth; ++depth) {
      char* columns = operand.data + depth * operand.depth_stride;
      char* rows = copy.values + depth * tile.width * row_bytes;
      inwards ? kernels().transpose(columns, operand.row_stride, rows, row_bytes, tile.rows,
                                    tile.width, size)
              : kernels().transpose(rows, row_bytes, columns, operand.row_stride, tile.width,
                                    tile.rows, size);
    }
  }

  Copy* copies_;  // per thread and operand
};

}  // namespace pynorm::cpu
