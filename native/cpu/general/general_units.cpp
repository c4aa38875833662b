#include "general_units.h"

#include "shapes.h"

namespace pynorm::cpu {
namespace {

constexpr int64_t kPartValues = 1 << 15;  // a unit of one part stays in a core's own cache
constexpr int64_t kUsualCells = 1024;     // per unit, unless one statistic has more
constexpr int64_t kLeastRows = 128;  // per part if `across`, so that its sums are small beside it
constexpr int64_t kLeastRun = 256;   // the fewest contiguous values that a unit should read
constexpr int64_t kGrain = 32;       // columns

// Pieces of `most` rounded to whole groups.
Split in_groups(int64_t total, int64_t most, int64_t group) {
  const int64_t length = std::min(std::max(most / group, int64_t{1}) * group, total);
  return {total, length, ceil_div(total, length)};
}

}  // namespace

GeneralUnits::GeneralUnits(const GeneralProblem& problem) : walk_(*problem.walk) {
  const int64_t sets = walk_.sets.count(), rows = walk_.rows.count(), width = walk_.columns.length;
  const int64_t fitting = kPartValues / std::max<int64_t>(rows * width, 1);
  // Rounding errors add up in a long sum, and float64 data has no spare bits for them.
  const int64_t most_terms = problem.x.dtype == DType::float64 ? 256 : kPartValues;
  if (walk_.across) {
    strips_ = in_groups(width, kUsualCells, problem.group);
    sets_ = in_groups(sets, std::min(fitting, kUsualCells / width), 1);
    rows_per_part_ = std::clamp(kPartValues / strips_.length, kLeastRows, most_terms);
  } else {
    const int64_t wanted = std::max(fitting, rows > 1 ? kLeastRun / width : 0);
    strips_ = {width, width, 1};
    sets_ = in_groups(sets, std::min(wanted, kUsualCells), problem.group);
    // Parts do not depend on the other statistics, so a row has the same bits in any batch.
    const int64_t share = std::clamp(kPartValues / problem.group, kUsualCells, 8 * most_terms);
    along_ = Split::into(width, share, kGrain);
    rows_per_part_ = std::clamp<int64_t>(share / along_.length, 1, most_terms / 2);
  }
  values = rows * width * (problem.segments.data ? 1 : sets);
  if (problem.segments.data) read_offsets(problem.segments), gather_segments();
  count = sets_.pieces * strips_.pieces;
  most_cells = sets_.length * (walk_.across ? strips_.length : 1);
}

void GeneralUnits::read_offsets(const Segments& segments) {
  const int64_t last = walk_.sets.count(), total = walk_.rows.count();
  offsets_.resize(last + 1);
  for (int64_t i = 0; i <= last; ++i) {
    offsets_[i] = segments[i];
    if (i == 0 || offsets_[i] >= offsets_[i - 1]) continue;
    refuse("segments must never fall, but offset ", i, " is ", offsets_[i], " after ",
           offsets_[i - 1]);
  }
  if (offsets_[0] == 0 && offsets_[last] == total) return;
  refuse("segments must run from 0 to ", total, ", the length of x, but run from ", offsets_[0],
         " to ", offsets_[last]);
}

// Groups neighbouring short segments into units of one part.
void GeneralUnits::gather_segments() {
  const int64_t segments = walk_.sets.count();
  const int64_t most = std::max<int64_t>(kUsualCells / walk_.columns.length, 1);
  int64_t first = 0;
  first_segments_.push_back(first);
  for (int64_t next = 1; next < segments; ++next) {
    if (next - first < most && offsets_[next + 1] - offsets_[first] <= rows_per_part_) continue;
    first_segments_.push_back(first = next);
  }
  sets_ = {segments, most, static_cast<int64_t>(first_segments_.size())};
  first_segments_.push_back(segments);
}

GeneralUnits::Unit GeneralUnits::operator[](int64_t index) const {
  const int64_t run = index / strips_.pieces;
  Unit unit;
  unit.columns = strips_[index % strips_.pieces];
  int64_t rows = walk_.rows.count();
  if (offsets_.empty()) {
    unit.sets = sets_[run];
  } else {
    unit.sets = {first_segments_[run], first_segments_[run + 1] - first_segments_[run]};
    rows = offsets_[first_segments_[run + 1]] - offsets_[unit.sets.begin];
  }
  unit.rows = Split::into(rows, rows_per_part_);
  unit.along = walk_.across ? Split{unit.columns.count, unit.columns.count, 1} : along_;
  unit.cells = unit.sets;
  if (walk_.across) {
    unit.cells = {unit.sets.begin * walk_.columns.length + unit.columns.begin,
                  unit.sets.count * unit.columns.count};
  }
  unit.values = rows * unit.columns.count * (offsets_.empty() ? unit.sets.count : 1);
  return unit;
}

Offsets GeneralUnits::distance_to_next(const Unit& unit) const {
  Offsets distance{};
  if (unit.columns.begin + unit.columns.count < walk_.columns.length) {
    distance.advance(walk_.columns.steps, unit.columns.count);
    return distance;
  }
  distance.advance(walk_.columns.steps, -unit.columns.begin);
  offsets_.empty() ? distance.advance(walk_.sets.last().steps, unit.sets.count)
                   : distance.advance(walk_.rows.last().steps, unit.rows.total);
  return distance;
}

}  // namespace pynorm::cpu
