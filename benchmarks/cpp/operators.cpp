// Every operator and direction beside a copy. Bytes per second count each full-size array once.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>

#include "device.h"
#include "peer.h"

namespace {

using pynorm::Array;
using pynorm::DType;
using pynorm::Operator;

// x is (outer, length, inner), with axis 1 the normalized one or that of the channels.
struct Case {
  const char* name;
  Operator op;
  int64_t length, inner;
  bool residual = false;
  bool channels_last = false;  // in memory
};

constexpr Case kCases[] = {
    {"layer", Operator::layer, 4096, 1},
    {"layer_columns", Operator::layer, 128, 4096},
    {"rms", Operator::rms, 4096, 1},
    {"l2", Operator::l2, 512, 1},
    {"add_layer", Operator::layer, 4096, 1, true},
    {"add_rms", Operator::rms, 4096, 1, true},
    {"group", Operator::group, 256, 1024},
    {"group_channels_last", Operator::group, 256, 1024, false, true},
    {"instance", Operator::instance, 64, 16384},
    {"batch", Operator::batch, 128, 4096},
    {"batch_channels_last", Operator::batch, 128, 1},
};

class Memory {
 public:
  // Random values between 0.5 and 2 in size.
  Array array(DType dtype, std::initializer_list<int64_t> shape) {
    int64_t bytes = dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
    for (int64_t length : shape) bytes *= length;
    std::vector<uint16_t> halves(bytes / 2);
    for (uint16_t& half : halves) half = 0x3f00 | (random_() & 0x80ff);
    blocks_.push_back(device::allocate(bytes));
    device::upload(blocks_.back().get(), halves.data(), bytes);
    return {blocks_.back().get(), dtype, shape};
  }

 private:
  std::minstd_rand random_;
  std::vector<std::shared_ptr<void>> blocks_;
};

int64_t bytes(const benchmark::State& state) { return state.range(0) << 20; }

void measure(benchmark::State& state, int arrays, const std::function<void()>& work) {
  work();
  for (auto _ : state) state.SetIterationTime(device::seconds(work));
  state.SetBytesProcessed(state.iterations() * arrays * bytes(state));
}

// The peer's time over ours by case and dtype: forward and then backward, each small and then
// large.
std::map<std::string, std::array<std::string, 4>> speedups;

// The median of as many turns as fit in a fifth of a second.
std::string speedup(const std::function<void()>& ours, const std::function<void()>& theirs) {
  std::vector<double> ratios;
  for (double spent = 0; spent < 0.2 || ratios.size() < 5;) {
    // Each runs twice, so that neither is timed on the caches as the other left them.
    const auto second_run = [&](const std::function<void()>& work) {
      spent += 2 * device::seconds(work);
      return device::seconds(work);
    };
    const double our_seconds = second_run(ours);
    ratios.push_back(second_run(theirs) / our_seconds);
  }
  std::sort(ratios.begin(), ratios.end());
  char text[16];
  std::snprintf(text, sizeof text, "%.2f", ratios[ratios.size() / 2]);
  return text;
}

void print_speedups() {
  const int small = device::kBytes >> 24, large = device::kBytes >> 20;
  std::printf(
      "\n| Speed-up over %s | forward, %d MiB | %d MiB | backward, %d MiB | %d MiB |\n"
      "|---|---|---|---|---|\n",
      peer->name, small, large, small, large);
  for (const auto& [name, cells] : speedups) {
    std::printf("| %s |", name.c_str());
    for (const std::string& cell : cells) std::printf(" %s |", cell.c_str());
    std::printf("\n");
  }
}

std::string name_of(const Case& c, DType dtype) {
  return std::string(c.name) + (dtype == DType::float32 ? "/float32" : "/bfloat16");
}

void time_copy(benchmark::State& state) {
  Memory memory;
  const Array from = memory.array(DType::float32, {bytes(state) / 4});
  const Array to = memory.array(DType::float32, {bytes(state) / 4});
  measure(state, 2, [&] { device::copy(to.data, from.data, bytes(state)); });
}

void time_operator(benchmark::State& state, Case c, DType dtype, bool is_backward) {
  Memory memory;
  const int64_t outer = bytes(state) / (dtype == DType::float32 ? 4 : 2) / c.length / c.inner;
  auto full = [&] {
    Array array = memory.array(dtype, {outer, c.length, c.inner});
    if (c.channels_last) array.strides[1] = 1, array.strides[2] = c.length;
    return array;
  };
  auto parameter = [&] { return memory.array(dtype, {c.length}); };
  pynorm::Norm norm(c.op);
  norm.axes = {1};
  norm.num_groups = 32;

  pynorm::Forward f;
  pynorm::Backward b;
  f.x = b.x = full();
  f.y = b.dx = full();
  const std::vector<int64_t> shape = pynorm::statistics_shape(norm, f.x);
  auto statistic = [&] {
    return shape.size() == 1 ? memory.array(DType::float64, {shape[0]})
                             : memory.array(DType::float64, {shape[0], shape[1]});
  };
  f.rstd = b.rstd = statistic();
  if (c.op != Operator::l2) f.weight = b.weight = parameter(), b.dweight = parameter();
  if (c.op != Operator::l2 && c.op != Operator::rms) {
    f.bias = b.bias = parameter(), b.dbias = parameter(), f.mean = b.mean = statistic();
  }
  if (c.residual) f.residual = b.dtotal = full(), f.total = b.x = full();

  const pynorm::Context context = device::context();
  auto forward = [&] { pynorm::forward(norm, f, context); };
  auto backward = [&] { pynorm::backward(norm, b, context); };
  if (is_backward) {
    forward();
    b.dy = full();
    measure(state, c.residual ? 4 : 3, backward);
  } else {
    measure(state, c.residual ? 4 : 2, forward);
  }

  if (!peer) return;
  const auto theirs = is_backward ? peer->backward(norm, f, b) : peer->forward(norm, f);
  if (!theirs) return;
  state.SetLabel(std::string(peer->name) + " runs " + theirs->kernel);
  const int column = 2 * is_backward + (bytes(state) == device::kBytes);
  std::string& cell = speedups[name_of(c, dtype)][column];
  if (!cell.empty()) return;  // Google Benchmark calls this again to choose its iterations
  cell = !theirs->agrees ? "other results"
         : is_backward   ? speedup(backward, theirs->run)
                         : speedup(forward, theirs->run);
}

template <class... Arguments>
void add(const std::string& name, Arguments... arguments) {
  benchmark::RegisterBenchmark(name.c_str(), arguments...)
      ->Arg(device::kBytes >> 24)  // in cache
      ->Arg(device::kBytes >> 20)
      ->ArgName("MiB")
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace

int main(int argc, char** argv) {
  add("copy", time_copy);
  for (const Case& c : kCases) {
    for (DType dtype : {DType::float32, DType::bfloat16}) {
      const std::string name = name_of(c, dtype);
      add(name + "/forward", time_operator, c, dtype, false);
      add(name + "/backward", time_operator, c, dtype, true);
    }
  }
  benchmark::Initialize(&argc, argv);
  try {
    benchmark::RunSpecifiedBenchmarks();
    if (peer) print_speedups();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
