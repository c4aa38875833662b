// Sizes the teams whose tiles are in shared memory, so that a statistic stays on chip if it can.
#pragma once

#include <functional>

#include "cuda/runtime/launch_table.h"
#include "fused_access.cuh"
#include "team.cuh"

namespace pynorm::cuda {

// Beyond this, rounding in a thread's sums could near the accuracy bound.
constexpr int most_rounds = 32;

// How many rounds of an array of `dtype` take as many bytes as `packs` 16-byte packs.
template <class A>
int rounds_for(int packs, DType dtype) {
  return std::clamp<int>(packs * pack_bytes / SharedTile<A>::bytes_per_round(dtype), 1,
                         most_rounds);
}

// Fewer rounds than usual where an array would otherwise leave much of the device idle.
template <class A>
int rounds_to_fill(int usual, int64_t values, const Device& device) {
  const int64_t threads = device.multiprocessors * largest_block;
  return std::clamp<int64_t>(values / A::width / threads, std::min(usual, 2), usual);
}

// A few statistics in large blocks would leave most multiprocessors idle.
inline bool fills_device(int64_t spans, const Device& device) {
  return 2 * spans * device.max_cluster >= device.multiprocessors;
}

struct TileNeeds {
  int usual_rounds;
  size_t bytes_per_round;  // of one thread, for all the arrays that it keeps
  int side_by_side = 1;
  int largest = largest_block;
  bool must_split = false;  // for a call that cannot run in one launch; see may_run_whole()
  bool may_grow = true;     // larger blocks or tiles are preferred to a split
  bool may_cluster = true;
};

// A span of several warps gets a block to itself. All threads that share a barrier then have the
// same sums, so a vote within each warp tells whether they must sum again with rescaling.
inline Teams teams_that_vote_by_warp(int64_t count, const TeamShape& shape, int block) {
  return {count, shape, shape.span() > warp_size ? 0 : block};
}

struct TileTeams {
  Teams teams;
  int rounds;  // at most
};

// lanes_for(rounds) is the size of a team whose threads take that many packs. In order of
// preference, a team gets one block, a cluster of blocks of the usual size, a cluster of larger
// blocks, or larger tiles. If none of those fits, it is split.
PYNORM_PLANNING inline TileTeams plan_tile_teams(Grid (*grid_of)(const Teams&, size_t),
                                                 int64_t count, const TileNeeds& needs,
                                                 const Device& device,
                                                 const std::function<int64_t(int)>& lanes_for) {
  const int usual = std::min<int>(launch_table.tile_block, needs.largest);
  const int cluster =
      std::min<int>(launch_table.cluster, needs.may_cluster ? device.max_cluster : 1);
  const size_t room = std::min(launch_table.tile_kilobytes * 1024, device.shared_bytes);
  const auto fits = [&](const Teams& teams, int rounds) {
    return grid_of(teams, rounds * needs.bytes_per_round).shared_bytes <= room;
  };
  const auto blocks_of = [&](int64_t lanes) {
    return ceil_div(round_to_warps(lanes * needs.side_by_side), usual);
  };
  const int lone_block = std::min<int>(launch_table.largest_lone_block, needs.largest);
  int rounds = needs.usual_rounds;
  const Teams usual_block(1, {usual / needs.side_by_side, needs.side_by_side}, usual);
  while (rounds > 1 && !fits(usual_block, rounds)) --rounds;

  const int most = needs.must_split ? 0 : needs.may_grow ? most_rounds : rounds;
  for (int more = rounds; more <= most; ++more) {
    const int64_t lanes = lanes_for(more);
    for (const int64_t parts : {int64_t{1}, std::min<int64_t>(blocks_of(lanes), cluster)}) {
      const int largest = parts == 1 && cluster > 1 ? std::max(lone_block, usual) : needs.largest;
      if (ceil_div(lanes, parts) > largest / needs.side_by_side) continue;
      const Teams teams =
          teams_that_vote_by_warp(count, {lanes, needs.side_by_side, parts}, usual / 2);
      if (fits(teams, more)) return {teams, more};
    }
  }
  const int64_t lanes = lanes_for(rounds);
  const TeamShape shape{lanes, needs.side_by_side, blocks_of(lanes), true};
  return {teams_that_vote_by_warp(count, shape, usual / 2), rounds};
}

}  // namespace pynorm::cuda
