// The last stage of a quantized norm, whose y exists in float32 only a stretch of a row at a time.
#pragma once

#include "cpu/runtime/parameters.h"
#include "cpu/runtime/tile.h"
#include "stages.h"

namespace pynorm::cpu {

class Quantizer {
 public:
  Quantizer(const FeatureForward& problem, int threads, Workspace& workspace)
      : p_(problem), floats_(workspace.take<float>(is_8_bit(p_.y.dtype) * threads * kMaxSegment)) {}

  explicit operator bool() const { return floats_; }

  // Writes some rows of y, and their scales. normalize(rows, columns, to) gives float32 values.
  template <class Normalize>
  void write(Operand y, int64_t rows, int64_t first_statistic, int thread,
             const Normalize& normalize) const {
    const int64_t width = p_.shape.reduced, block = p_.quantization.block;
    float* const floats = floats_ + thread * kMaxSegment;
    // A stretch holds whole blocks, of several rows if they are short.
    const int64_t most_columns = block > kMaxSegment ? block : kMaxSegment / block * block;
    const Split some_rows = Split::into(rows, kNearValues / width);
    for (int64_t piece = 0; piece < some_rows.pieces; ++piece) {
      const Span taken = some_rows[piece];
      for (int64_t left = 0; left < width; left += most_columns) {
        const Span columns{left, std::min(most_columns, width - left)};
        if (block <= kMaxSegment) normalize(taken, columns, floats);
        const float* values = floats;
        for (int64_t row = taken.begin; row < taken.begin + taken.count; ++row) {
          int64_t index = ((first_statistic + row) * width + left) / block;
          for (int64_t i = left; i < left + columns.count; i += block, ++index) {
            char* to = y.data + row * y.row_stride + i;
            if (block <= kMaxSegment) {
              write_block(index, to, [&](auto use) { use(values, Span{0, block}); });
              values += block;
            } else {  // normalized twice, for its peak and then for its values
              write_block(index, to, [&](auto use) {
                for (int64_t done = 0; done < block; done += kMaxSegment) {
                  const int64_t count = std::min(kMaxSegment, block - done);
                  normalize(taken, Span{i + done, count}, floats);
                  use(floats, Span{done, count});
                }
              });
            }
          }
        }
      }
    }
  }

 private:
  static constexpr int64_t kNearValues = 4096;  // so many values stay in the L1 cache

  // visit(use) must call use(values, their span in the block) for every part of the block.
  template <class Visit>
  void write_block(int64_t index, char* to, const Visit& visit) const {
    const Kernels& isa = kernels();
    const Quantization& quantization = p_.quantization;
    float peak = 0;
    if (quantization.scale) {
      visit([&](const float* y, Span span) { peak = isa.peak(y, span.count, peak); });
      quantization.scale[index] = quantized_scale(peak, p_.y.dtype);
    }
    const float scale = quantization.scale ? quantization.scale[index] : *quantization.fixed_scale;
    visit([&](const float* y, Span span) {
      isa.quantize(y, span.count, scale, {to + span.begin, p_.y.dtype});
    });
  }

  const FeatureForward& p_;
  float* floats_;  // per thread
};

}  // namespace pynorm::cpu
