// The memory floor: a threaded copy and a threaded sum, with cached or streaming stores.
// Compiled with -march=native. The output starts on a cache line.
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

template <class Value>
void fill(char* out, int64_t bytes, bool streaming, int threads, Value value) {
  Vector* to = reinterpret_cast<Vector*>(out);
#pragma omp parallel for num_threads(threads) firstprivate(to, value)
  for (int64_t i = 0; i < bytes / int64_t{sizeof(Vector)}; ++i) {
    if (streaming) {
      stream(to + i, value(i));
    } else {
      to[i] = value(i);
    }
  }
}

}  // namespace

extern "C" void floor_copy(const char* a, char* out, int64_t bytes, bool streaming, int threads) {
  fill(out, bytes, streaming, threads, [a](int64_t i) { return load(a, i); });
}

extern "C" void floor_add(const char* a, const char* b, char* out, int64_t bytes, bool streaming,
                          int threads) {
  fill(out, bytes, streaming, threads, [a, b](int64_t i) { return load(a, i) + load(b, i); });
}
