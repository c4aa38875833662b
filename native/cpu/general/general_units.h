// Cuts a walk into units, which hold whole statistics, and units into parts. Both follow from the
// shape and the segments alone, so any number of threads adds the same numbers in the same order.
#pragma once

#include <vector>

#include "cpu/runtime/split.h"
#include "general_tile.h"

namespace pynorm::cpu {

class GeneralUnits {
 public:
  struct Unit {
    int64_t parts() const { return std::max<int64_t>(rows.pieces, 1) * along.pieces; }

    Span sets, columns, cells;
    // The cuts into parts; with segments, `rows` spans all of the unit's segments.
    Split rows, along;
    int64_t values;
  };

  // Throws std::invalid_argument for bad offsets.
  explicit GeneralUnits(const GeneralProblem& problem);

  Unit operator[](int64_t index) const;

  // The offsets from a unit's first value to the next unit's, assuming that units are evenly
  // spaced.
  Offsets distance_to_next(const Unit& unit) const;

  // Calls visit(tile) for each tile of a part, with `tile.sums` moved on to the tile's first cell.
  template <class Visit>
  void for_each_tile(const Unit& unit, int64_t part, GeneralTile tile, Visit visit) const {
    const Span along = unit.along[part % unit.along.pieces];
    const Span part_rows = unit.rows[part / unit.along.pieces];
    const Cells sums = tile.sums;
    tile.across = walk_.across;
    tile.columns = {along.count, walk_.columns.steps};
    Offsets corner{};
    corner.advance(walk_.columns.steps, unit.columns.begin + along.begin);
    auto visit_rows = [&](Span rows, const Offsets& first_set) {
      for_each_run(walk_.rows, rows, first_set, [&](int64_t, const Offsets& start, Dimension run) {
        tile.start = start, tile.rows = run;
        visit(tile);
      });
    };
    for_each_run(walk_.sets, unit.sets, corner, [&](int64_t set, Offsets start, Dimension run) {
      const int64_t width = walk_.across ? along.count : 1;
      auto aim = [&](int64_t at) {
        if (sums.count) tile.sums = sums.from((at - unit.sets.begin) * width);
      };
      tile.sets = run;
      if (offsets_.empty()) return aim(set), visit_rows(part_rows, start);
      tile.sets.length = 1;
      for (int64_t s = set; s < set + run.length; ++s, start.advance(run.steps, 1)) {
        const int64_t left = offsets_[s + 1] - offsets_[s] - part_rows.begin;
        aim(s), visit_rows({offsets_[s] + part_rows.begin, std::min(left, part_rows.count)}, start);
      }
    });
  }

  int64_t count, most_cells;
  int64_t values;  // of x

 private:
  // Calls visit(first place, its offsets, run) for the runs of `places` along the last dimension.
  template <class Visit>
  static void for_each_run(const Dimensions& list, Span places, const Offsets& origin,
                           Visit visit) {
    while (places.count > 0) {
      Offsets start = origin;
      int64_t rest = places.begin, room = places.count;
      for (int i = list.size - 1; i > 0; --i) {
        const int64_t place = rest % list.at[i].length;
        if (i == list.size - 1) room = std::min(room, list.at[i].length - place);
        start.advance(list.at[i].steps, place), rest /= list.at[i].length;
      }
      start.advance(list.at[0].steps, rest);
      visit(places.begin, start, Dimension{room, list.last().steps});
      places = places.from(room);
    }
  }

  void read_offsets(const Segments& segments);
  void gather_segments();

  const Walk& walk_;
  Split sets_, strips_, along_;
  int64_t rows_per_part_;
  std::vector<int64_t> offsets_;
  // The first segment of each run that shares units, and then the number of segments.
  std::vector<int64_t> first_segments_;
};

}  // namespace pynorm::cpu
