// A run of one tile's K steps. Unless it is the whole tile, its sums go to `slot` in the workspace.
struct Work {
  u32 tile;
  int first, last;
  int slot;  // WHOLE if there is none
};
constexpr int WHOLE = -1;

// The steps of this work that the tile has: in a list of groups, K differs from tile to tile.
DEVICE int steps_of(const Work& work, const Tile& tile) {
  return greater<int>(lesser<i64>(work.last, ceil_div<i64>(tile.k, TILE_K)) - work.first, 0);
}

// Chiplets take blocks in turn, and each has its own L2. Renumbering gives each chiplet a run of neighbouring tiles.
DEVICE u32 worker_id(u32 workers) {
  const u32 id = block_id() / CLUSTER, chiplet = id % CHIPLETS;
  return chiplet * (workers / CHIPLETS) + lesser(chiplet, workers % CHIPLETS) + id / CHIPLETS;
}
