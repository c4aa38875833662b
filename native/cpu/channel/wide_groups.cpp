#include "wide_groups.h"

#include <numeric>

#include "channel_tiling.h"
#include "cpu/runtime/caching.h"
#include "cpu/runtime/parameters.h"

namespace pynorm::cpu {
namespace {

constexpr int64_t kSliceChannels = 512;

// A thread's scratch memory, with a value for each channel of its slice.
struct SliceMemory {
  KernelMemory kernel;
  double mean[kSliceChannels], rstd[kSliceChannels], weight[kSliceChannels], bias[kSliceChannels];
  double sum_g[kSliceChannels], sum_gx[kSliceChannels];
  double dbias[kSliceChannels], dweight[kSliceChannels];
};

class Slices {
 public:
  struct Slice {
    int64_t index, statistic;
    Span channels;  // counted through all samples
    int thread;
  };

  Slices(const ChannelProblem& problem, int arrays, Workspace& workspace)
      : p_(problem),
        shape_(problem.shape),
        split_(Split::into(shape_.group_size(), kSliceChannels, 16)),
        bytes_(statistics() * shape_.values_per_group() * size_of(p_.x.dtype)),
        threads_(threads_for(bytes_)),
        grid_(shape_.outer, split_.length, shape_.inner, shape_.channels * shape_.inner,
              p_.x.dtype),
        caching_(arrays * bytes_, 0, false),
        memory_(workspace.take<SliceMemory>(threads_)),
        sums_(workspace.take<double>(threads_ * grid_.sums_size())) {}

  int64_t statistics() const { return shape_.samples * shape_.groups; }
  int64_t per_statistic() const { return split_.pieces; }
  SliceMemory& memory(const Slice& slice) const { return memory_[slice.thread]; }

  // One thread takes the same channels of every sample, in order.
  template <class Body>
  void for_each(const Body& body) const {
    parallel_for(threads_, shape_.groups * split_.pieces, [&](int thread, int64_t task) {
      const int64_t piece = task % split_.pieces;
      for (int64_t s = task / split_.pieces; s < statistics(); s += shape_.groups) {
        const Span within = split_[piece];
        body(Slice{s * split_.pieces + piece,
                   s,
                   {s * shape_.group_size() + within.begin, within.count},
                   thread});
      }
    });
  }

  Operand operand(Vector array, const Slice& slice) const {
    if (!array.data) return {};
    const int64_t sample = slice.statistic / shape_.groups,
                  channel = slice.channels.begin % shape_.channels;
    const int64_t offset = (sample * shape_.outer * shape_.channels + channel) * shape_.inner;
    return {static_cast<char*>(array.data) + offset * size_of(array.dtype), array.dtype};
  }

  Output result(const Tile& tile, Vector array, const Slice& slice, bool accumulate = false) const {
    return output(tile, operand(array, slice), caching_, accumulate);
  }

  Tile tile_of_x(const Slice& slice) const {
    Tile tile(&memory(slice).kernel, caching_.is_near);
    tile.x = operand(p_.x, slice);
    tile.negligible_variance = p_.eps;
    return tile;
  }

  Tile tile(const Slice& slice, const double* mean, const double* rstd) const {
    SliceMemory& m = memory(slice);
    auto read = [&](Parameter parameter, int64_t sharing, double if_absent, double* to) {
      if (sharing == 1 || !parameter.data) {
        return read_channels(parameter, 1, if_absent, shape_, slice.channels, to);
      }
      read_doubles(parameter, {slice.statistic % shape_.groups, 1}, to);
      repeat_each(to, 1, slice.channels.count, to);
    };
    read(p_.weight, p_.channels_per_weight, 1, m.weight),
        read(p_.bias, p_.channels_per_bias, 0, m.bias);
    for (int64_t i = 0; i < slice.channels.count; ++i) m.weight[i] += p_.weight_offset;
    Tile tile = tile_of_x(slice);
    tile.form = Form::channel, tile.pipeline = pipeline_for_tiles(p_),
    tile.skip = operand(p_.skip, slice);
    tile.mean = spread(mean[slice.statistic], slice, m.mean);
    tile.rstd = spread(rstd[slice.statistic], slice, m.rstd);
    tile.channel_weight = m.weight, tile.channel_bias = m.bias;
    return tile;
  }

  static const double* spread(double value, const Slice& slice, double* to) {
    return std::fill_n(to, slice.channels.count, value), to;
  }

  void apply(Operation operation, const Tile& tile, const Slice& slice,
             double* sums = nullptr) const {
    for (int64_t part = 0; part < grid_.parts(); ++part) {
      grid_.run_tile(operation, tile, part, slice.channels.count, true, sums);
    }
  }

  PartialSums sums_per_channel(const Tile& tile, const Slice& slice) const {
    double* sums = sums_ + slice.thread * grid_.sums_size();
    apply(kGradientSums, tile, slice, sums);
    return grid_.merged(kGradientSums, sums, slice.channels.count);
  }

  // A slice is one contiguous run of values at each outer index.
  Moments moments(const Slice& slice) const {
    Moments moments{static_cast<double>(shape_.outer * slice.channels.count * shape_.inner), 0, 0};
    Tile tile = tile_of_x(slice);
    tile.depth = shape_.outer, tile.rows = 1, tile.width = slice.channels.count * shape_.inner;
    tile.x.depth_stride = shape_.channels * shape_.inner * size_of(p_.x.dtype);
    tile.first = &moments.mean, tile.second = &moments.m2;
    run(kMoments, tile);
    return moments;
  }

 private:
  const ChannelProblem& p_;
  const ChannelShape& shape_;
  Split split_;
  int64_t bytes_;
  int threads_;
  TileGrid grid_;
  Caching caching_;
  SliceMemory* memory_;
  double* sums_;
};

struct SliceSums {
  double g, gx;           // times the weight
  double dbias, dweight;  // for a parameter that the group shares
};

}  // namespace

bool has_wide_groups(const ChannelProblem& problem) {
  constexpr Stages kStages = kAffine | Stages::broadcast | Stages::parameter_sets | Stages::skip |
                             kActivations | Stages::cast;
  const ChannelShape& shape = problem.shape;
  return is_within(problem.pipeline.stages, kStages) && shape.group_size() > 8 * kSliceChannels &&
         shape.outer * shape.inner < 256;
}

void solve_in_slices(const ChannelForward& p, Workspace& workspace) {
  const Slices slices(p, 2, workspace);
  const int64_t statistics = slices.statistics(), pieces = slices.per_statistic();
  Moments* moments = workspace.take<Moments>(statistics * pieces);
  slices.for_each(
      [&](const Slices::Slice& slice) { moments[slice.index] = slices.moments(slice); });

  double* mean = p.mean ? p.mean : workspace.take<double>(statistics);
  double* rstd = p.rstd ? p.rstd : workspace.take<double>(statistics);
  for (int64_t s = 0; s < statistics; ++s) {
    const Moments all =
        std::accumulate(moments + s * pieces + 1, moments + (s + 1) * pieces, moments[s * pieces],
                        [](Moments a, Moments b) { return merge(a, b); });
    mean[s] = all.mean, rstd[s] = variance_scaling(all.count, p.eps).rstd(all.m2);
  }

  slices.for_each([&](const Slices::Slice& slice) {
    Tile tile = slices.tile(slice, mean, rstd);
    tile.y = slices.result(tile, p.y, slice);
    slices.apply(kNormalize, tile, slice);
  });
}

void solve_in_slices(const ChannelBackward& p, Workspace& workspace) {
  const ChannelShape& shape = p.shape;
  const Slices slices(p, 3, workspace);
  const int64_t statistics = slices.statistics(), pieces = slices.per_statistic();
  const int64_t statistics_per_set = p.has(Stages::parameter_sets) ? statistics : shape.groups;
  auto tile_of = [&](const Slices::Slice& slice) {
    Tile tile = slices.tile(slice, p.mean, p.rstd);
    tile.dy = slices.operand(p.dy, slice);
    return tile;
  };

  SliceSums* parts = workspace.take<SliceSums>(statistics * pieces);
  slices.for_each([&](const Slices::Slice& slice) {
    SliceMemory& m = slices.memory(slice);
    const PartialSums sums = slices.sums_per_channel(tile_of(slice), slice);
    const bool is_first = slice.statistic < statistics_per_set;
    SliceSums part{};
    for (int64_t i = 0; i < slice.channels.count; ++i) {
      part.g += m.weight[i] * sums.first[i], part.gx += m.weight[i] * sums.second[i];
      part.dbias += sums.first[i], part.dweight += sums.second[i];
      m.dbias[i] = sums.first[i] + (is_first ? 0 : m.dbias[i]);
      m.dweight[i] = sums.second[i] + (is_first ? 0 : m.dweight[i]);
    }
    parts[slice.index] = part;
    if (slice.statistic < statistics - statistics_per_set) return;
    const Span span{slice.channels.begin % (statistics_per_set * shape.group_size()),
                    slice.channels.count};
    if (p.channels_per_bias == 1) write_gradient(m.dbias, span, p.dbias);
    if (p.channels_per_weight == 1) write_gradient(m.dweight, span, p.dweight);
  });

  // Adds each statistic's parts into its first part. Where samples share a parameter, also adds
  // each sample's gradient into the previous sample's.
  for (int64_t s = statistics - 1; s >= 0; --s) {
    SliceSums& all = parts[s * pieces];
    for (const SliceSums* part = &all + 1; part < &all + pieces; ++part) {
      all = {all.g + part->g, all.gx + part->gx, all.dbias + part->dbias,
             all.dweight + part->dweight};
    }
    if (s >= statistics_per_set) {
      SliceSums& earlier = parts[(s - statistics_per_set) * pieces];
      earlier.dbias += all.dbias, earlier.dweight += all.dweight;
      continue;
    }
    if (p.channels_per_bias > 1) write_gradient(&all.dbias, {s, 1}, p.dbias);
    if (p.channels_per_weight > 1) write_gradient(&all.dweight, {s, 1}, p.dweight);
  }

  if (!p.dx.data && !p.dskip.data) return;
  const Scaling scaling = variance_scaling(static_cast<double>(shape.values_per_group()), p.eps);
  slices.for_each([&](const Slices::Slice& slice) {
    SliceMemory& m = slices.memory(slice);
    const SliceSums& all = parts[slice.statistic * pieces];
    Tile tile = tile_of(slice);
    tile.gain = tile.rstd, tile.scaling = scaling;
    tile.sum_g = Slices::spread(all.g, slice, m.sum_g);
    tile.sum_gx = Slices::spread(all.gx, slice, m.sum_gx);
    tile.dx = slices.result(tile, p.dx, slice, p.accumulate_dx);
    tile.dskip = slices.result(tile, p.dskip, slice, p.accumulate_dskip);
    slices.apply(kInputGradient, tile, slice);
  });
}

}  // namespace pynorm::cpu
