#include "options.h"

#include <cstring>
#include <tuple>

#include "shapes.h"

namespace pynorm::xla {
namespace {

// All members of Norm except `axes`, which is packed after them, and `exchange`, which the handler
// sets. A new member of Norm stops this from compiling, so none can be forgotten.
auto options_of(Norm& norm) {
  auto& [op, eps, axes, weight_offset, eps_mode, channel_axis, activation, num_groups, training,
         momentum, unbiased, exchange, dtype, total_dtype, block, gate_activation, gate_first,
         negative_slope] = norm;
  return std::tie(op, eps, weight_offset, eps_mode, channel_axis, activation, num_groups, training,
                  momentum, unbiased, dtype, total_dtype, block, gate_activation, gate_first,
                  negative_slope);
}

struct Writer {
  template <class Integer>
  void write(Integer value) {
    words.push_back(static_cast<int64_t>(value));
  }
  void write(double value) { std::memcpy(&words.emplace_back(), &value, sizeof value); }
  template <class T>
  void write(std::optional<T> value) {
    write(value.has_value());
    if (value) write(*value);
  }

  std::vector<int64_t> words;
};

struct Reader {
  int64_t next() {
    if (position == end) refuse("the options end too soon");
    return *position++;
  }
  template <class Integer>
  void read(Integer& value) {
    value = static_cast<Integer>(next());
  }
  void read(double& value) {
    const int64_t word = next();
    std::memcpy(&value, &word, sizeof value);
  }
  template <class T>
  void read(std::optional<T>& value) {
    if (next()) read(value.emplace());
  }

  std::vector<int64_t>::const_iterator position, end;
};

}  // namespace

std::vector<int64_t> pack(Norm norm, int ndim) {
  Writer writer;
  std::apply([&](auto... options) { (writer.write(options), ...); }, options_of(norm));
  for (int64_t axis : norm.axes) writer.write(axis >= 0 && axis < ndim ? axis - ndim : axis);
  return writer.words;
}

Norm unpack(const std::vector<int64_t>& words) {
  Norm norm;
  Reader reader{words.begin(), words.end()};
  std::apply([&](auto&... options) { (reader.read(options), ...); }, options_of(norm));
  norm.axes.assign(reader.position, reader.end);
  return norm;
}

}  // namespace pynorm::xla
