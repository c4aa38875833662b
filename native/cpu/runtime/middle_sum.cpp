#include "drivers.h"
#include "parameters.h"
#include "threads.h"

namespace pynorm::cpu {

void solve(const MiddleSum& sum) {
  constexpr int64_t kPiece = 512;
  const Split pieces = Split::into(sum.inner, kPiece, 8);
  const int threads = threads_for(sum.outer * sum.count * sum.inner * sizeof(double));
  parallel_for(threads, sum.outer * pieces.pieces, [&](int, int64_t task) {
    const int64_t outer = task / pieces.pieces;
    const Span piece = pieces[task % pieces.pieces];
    const double* row = sum.from + outer * sum.count * sum.inner + piece.begin;
    double totals[kPiece];
    std::copy_n(row, piece.count, totals);
    for (int64_t done = 1; done < sum.count; ++done) {
      row += sum.inner;
      for (int64_t i = 0; i < piece.count; ++i) totals[i] += row[i];
    }
    write_gradient(totals, {outer * sum.inner + piece.begin, piece.count}, sum.to);
  });
}

}  // namespace pynorm::cpu
