// Cuts a range into pieces.
#pragma once

#include <algorithm>

#include "formulas.h"

namespace pynorm::cpu {

constexpr int64_t kKiB = 1024, kMiB = 1024 * kKiB;

struct Span {
  Span from(int64_t skipped) const { return {begin + skipped, count - skipped}; }

  int64_t begin, count;
};

// Pieces of one length, and a last one that may be shorter.
struct Split {
  // Pieces of about `most` that are as equal as possible. Their length is a multiple of `grain`,
  // unless `most` is smaller than that.
  static Split into(int64_t total, int64_t most, int64_t grain = 1) {
    if (total <= most) return {total, total, total > 0};
    most = std::max<int64_t>(most, 1);
    if (most < grain) grain = 1;
    const int64_t pieces = ceil_div(total, most / grain * grain);
    const int64_t length = ceil_div(ceil_div(total, pieces), grain) * grain;
    return {total, length, ceil_div(total, length)};
  }

  // Like into(), for pieces that threads share. Three to seven pieces are rounded up to four or
  // eight, so that they divide evenly among threads.
  static Split to_share(int64_t total, int64_t most, int64_t grain) {
    const Split split = into(total, most, grain);
    if (split.pieces < 3 || split.pieces > 7) return split;
    const int64_t length = ceil_div(total, split.pieces <= 4 ? 4 : 8);
    return into(total, length < grain ? length : ceil_div(length, grain) * grain, grain);
  }

  Span operator[](int64_t piece) const {
    return {piece * length, std::min(length, total - piece * length)};
  }

  int64_t total, length, pieces;
};

}  // namespace pynorm::cpu
