// What the forward and backward jobs of the channel norms have in common.
#pragma once

#include "channel_tiling.h"
#include "cpu/runtime/caching.h"
#include "cpu/runtime/schedule.h"

namespace pynorm::cpu {

class ChannelJob : public OptionalSteps {
 public:
  int64_t reduce_parts = 0, apply_parts = 0, slot_size = 0;

 protected:
  // A unit's scratch memory, its slot, starts with these arrays, each with a value per channel.
  enum Column { kMean, kRstd, kWeight, kBias, kSumG, kSumGx, kColumnCount };

  ChannelJob(const ChannelProblem& problem, const ChannelUnits& units, const Schedule& schedule,
             int arrays_read, Workspace& workspace)
      : shape_(problem.shape),
        units_(units),
        applied_(shape_.outer, units.most_channels, shape_.inner, shape_.channels * shape_.inner,
                 problem.x.dtype, schedule.least_apply_parts()),
        caching_((arrays_read + 1) * units.bytes, arrays_read * units.unit_bytes, schedule.by_unit),
        problem_(problem),
        context_(workspace.context) {
    if (problem.exchange) {
      message_ = workspace.take<double>((1 + problem.exchange->size()) * message_size());
      message_[0] = static_cast<double>(shape_.values_per_group());
    }
  }

  // The part of a task's unit that batches have not finished.
  ChannelUnits::Unit unit_of(const Task& task) const {
    const auto unit = units_[task.unit];
    return units_.part_of(unit, Span{0, unit.groups.count}.from(task.done));
  }

  // Each column is padded, so that a whole vector can start at any of its values.
  int64_t column_size() const { return units_.most_channels + 8; }
  double* column(const Task& task, int which) const { return task.slot + which * column_size(); }

  // Batches need whole groups of whole rows in one tile, and a plain kernel.
  bool takes_batches(const TileGrid& reduced) const {
    constexpr Stages kTaken =
        without(kChannelDriverStages, Stages::exchange | Stages::uncentred_groups) |
        plain_stage(Form::channel);
    return reduced.has_whole_rows() && shape_.outer == 1 && shape_.inner > 1 &&
           caching_.holds_unit && units_.most_channels <= kMaxStatistics &&
           is_within(problem_.pipeline.stages, kTaken);
  }

  // Runs kForward or kBackward on a tile that has a unit's operands, and returns the finished part.
  ChannelUnits::Unit run_in_batches(Operation operation, Tile& tile, Task& task) const {
    const auto unit = unit_of(task);
    tile.rows = unit.channels.count, tile.width = shape_.inner, tile.group = shape_.group_size();
    tile.for_each_operand(
        [&](Operand& operand) { operand.row_stride = tile.width * size_of(operand.dtype); });
    tile.scaling = problem_.scaling(static_cast<double>(shape_.values_per_group()));
    plan_batches(tile);
    task.done = cpu::run_in_batches(operation, tile) / tile.group;
    return units_.part_of(unit, {0, task.done});
  }

  void read_parameters(const Task& task, const ChannelUnits::Unit& unit) const {
    read_channels(problem_.weight, problem_.channels_per_weight, 1, shape_, unit.channels,
                  column(task, kWeight));
    for (int64_t i = 0; problem_.weight_offset != 0 && i < unit.channels.count; ++i) {
      column(task, kWeight)[i] += problem_.weight_offset;
    }
    read_channels(problem_.bias, problem_.channels_per_bias, 0, shape_, unit.channels,
                  column(task, kBias));
  }

  // Gives each channel its group's value.
  void spread(const double* per_group, const Task& task, const ChannelUnits::Unit& unit,
              Column which) const {
    repeat_each(per_group, unit.groups.count, shape_.group_size(), column(task, which));
  }

  // With `prefetch_next`, reading the operand prefetches the next unit.
  Operand operand(Vector array, const Task& task, const ChannelUnits::Unit& unit,
                  bool prefetch_next = false) const {
    if (!array.data) return {};
    const int64_t size = size_of(array.dtype);
    Operand result{static_cast<char*>(array.data) + unit.offset * size, array.dtype};
    if (prefetch_next && caching_.prefetches_units && task.unit + 1 < units_.count) {
      result.ahead = (units_[task.unit + 1].offset - unit.offset) * size;
    }
    return result;
  }

  Tile tile_with_statistics(const Task& task) const {
    Tile tile(task.memory, caching_.is_near);
    tile.form = Form::channel;
    tile.pipeline = pipeline_for_tiles(problem_);
    tile.pipeline.stages = without(tile.pipeline.stages, Stages::frozen);  // only dx depends on it
    tile.mean = column(task, kMean);
    tile.rstd = column(task, kRstd);
    tile.channel_weight = column(task, kWeight);
    tile.channel_bias = column(task, kBias);
    return tile;
  }

  // Copies a unit's sums into this rank's message.
  void post(const PartialSums& sums, const ChannelUnits::Unit& unit) const {
    const PartialSums place = share_of(unpack(message_), unit);
    std::copy_n(sums.first, unit.channels.count, place.first);
    std::copy_n(sums.second, unit.channels.count, place.second);
  }

  // Merges what every rank has posted, in rank order, so that all get the same bits.
  PartialSums gather(Operation operation) const {
    double* all = message_ + message_size();
    problem_.exchange->all_gather(message_, all, message_size(), context_);
    PartialSums total = unpack(all);
    for (int rank = 1; rank < problem_.exchange->size(); ++rank) {
      absorb(operation, total, unpack(all + rank * message_size()), shape_.channels);
    }
    return total;
  }

  static PartialSums share_of(const PartialSums& all, const ChannelUnits::Unit& unit) {
    return {all.first + unit.channels.begin, all.second + unit.channels.begin, all.count};
  }

  const ChannelShape& shape_;
  const ChannelUnits& units_;
  TileGrid applied_;
  Caching caching_;

 private:
  int64_t message_size() const { return 1 + 2 * shape_.channels; }
  PartialSums unpack(double* message) const {
    return {message + 1, message + 1 + shape_.channels, message[0]};
  }

  const ChannelProblem& problem_;
  const Context& context_;
  double* message_ = nullptr;  // this rank's, then room for all
};

}  // namespace pynorm::cpu
