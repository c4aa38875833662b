// Every launch choice that is a matter of speed alone. The first value of each is in force, and
// the others are what the sweep of scripts/gpu-check tries. No CUDA header is needed.
#pragma once

#include <atomic>
#include <string>
#include <vector>

namespace pynorm::cuda {

struct LaunchChoice {
  LaunchChoice(std::vector<LaunchChoice*>& table, const char* name, std::vector<int> values)
      : name(name), values(values), value(values.front()) {
    table.push_back(this);
  }
  int get() const { return value.load(std::memory_order_relaxed); }
  operator int() const { return get(); }

  const char* const name;
  const std::vector<int> values;
  std::atomic<int> value;
};

#define PYNORM_CHOICE(name, ...)    \
  LaunchChoice name {               \
    choices, #name, { __VA_ARGS__ } \
  }

// Tiles are counted in the packs that one thread takes, and blocks in threads.
struct LaunchTable {
  std::vector<LaunchChoice*> choices;

  // Whether a kernel may start while the one before it drains. PYNORM_DEPENDENT_LAUNCH sets it.
  PYNORM_CHOICE(dependent_launch, 1, 0);
  // Rows, planes and strips of columns that are not whole packs go one by one below this length.
  PYNORM_CHOICE(shortest_unaligned, 16, 4, 64, 1 << 30);

  // Rows forward, in registers. Narrow rows are those that a warp can take.
  PYNORM_CHOICE(narrow_row_packs, 4, 2);
  PYNORM_CHOICE(row_packs, 2, 1, 4);
  PYNORM_CHOICE(centred_row_packs, 4, 2);
  PYNORM_CHOICE(row_block, 256, 128);
  PYNORM_CHOICE(longest_register_row, 2048, 1024, 128);  // packs
  PYNORM_CHOICE(prefetch_parameters, 1, 0);              // where rows are few
  // Rows backward.
  PYNORM_CHOICE(row_gradient_block, 512, 256);
  PYNORM_CHOICE(row_gradient_part, 256, 512);  // the block size when a team needs several blocks
  PYNORM_CHOICE(unaligned_gradient_block, 128, 384);

  // Tiles in shared memory: wide rows forward, channels first, and columns.
  PYNORM_CHOICE(tile_packs, 8, 4, 12, 16);
  PYNORM_CHOICE(gradient_tile_packs, 6, 2, 4, 8);
  PYNORM_CHOICE(fused_row_packs, 12, 4, 8, 16);  // held as float32
  PYNORM_CHOICE(column_packs, 12, 6, 24);
  PYNORM_CHOICE(column_gradient_packs, 6, 3, 12);
  PYNORM_CHOICE(teams_side_by_side, 8, 16, 32);
  PYNORM_CHOICE(tile_block, 256, 128, 512);
  PYNORM_CHOICE(largest_lone_block, 512, 256);  // a larger team gets a cluster
  PYNORM_CHOICE(tile_kilobytes, 227, 113, 75);  // the most for one block
  PYNORM_CHOICE(cluster, 8, 4, 2, 1);           // the most blocks

  // Channels last, in rows per thread.
  PYNORM_CHOICE(fewest_reduced_rows, 8, 4, 16);
  PYNORM_CHOICE(most_reduced_rows, 64, 32);
  PYNORM_CHOICE(output_rows, 4, 8, 16);
  PYNORM_CHOICE(dx_rows, 8, 4, 16);
  // A large batch of planes that are not whole packs is read as channels last below this size.
  PYNORM_CHOICE(smallest_unaligned_plane, 1024, 128, 32);
  PYNORM_CHOICE(small_channel_kilobytes, 48, 0, 96);  // unless a channel is at most this large

  PYNORM_CHOICE(merge_entries, 4, 2, 8);  // partial results per thread
};

#undef PYNORM_CHOICE

extern LaunchTable launch_table;

// Throws std::invalid_argument unless the table lists that value under that name.
void set_launch_choice(const std::string& name, int value);

// Applies PYNORM_DEPENDENT_LAUNCH. Throws std::invalid_argument unless it is unset, 0 or 1.
void read_launch_environment();

}  // namespace pynorm::cuda
