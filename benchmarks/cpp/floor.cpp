// The memory floor: a threaded sum of one to four arrays, with cached or streaming stores.
// Compiled with -march=native. The output starts on a cache line.
#include <array>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__)
using Vector = __m512i;
void stream(Vector* to, Vector v) { _mm512_stream_si512(to, v); }
#elif defined(__AVX2__)
using Vector = __m256i;
void stream(Vector* to, Vector v) { _mm256_stream_si256(to, v); }
#elif defined(__SSE2__)
using Vector = __m128i;
void stream(Vector* to, Vector v) { _mm_stream_si128(to, v); }
#else
using Vector = int64_t __attribute__((vector_size(16)));
void stream(Vector* to, Vector v) { *to = v; }
#endif

Vector load(const char* from, int64_t index) {
  Vector v;
  std::memcpy(&v, from + index * sizeof v, sizeof v);
  return v;
}

template <int kTerms>
void sum(const char* const* terms, char* out, int64_t bytes, bool streaming, int threads) {
  Vector* to = reinterpret_cast<Vector*>(out);
  const char* from[kTerms];
  std::memcpy(from, terms, sizeof from);
#pragma omp parallel for num_threads(threads) firstprivate(to, from)
  for (int64_t i = 0; i < bytes / int64_t{sizeof(Vector)}; ++i) {
    Vector value = load(from[0], i);
    for (int term = 1; term < kTerms; ++term) value += load(from[term], i);
    if (streaming) {
      stream(to + i, value);
    } else {
      to[i] = value;
    }
  }
}

}  // namespace

extern "C" void floor_sum(const char* const* terms, int count, char* out, int64_t bytes,
                          bool streaming, int threads) {
  constexpr std::array kSums{sum<1>, sum<2>, sum<3>, sum<4>};
  kSums.at(count - 1)(terms, out, bytes, streaming, threads);
}
