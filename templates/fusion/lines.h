// A second kernel finishes the rows or columns that span several tiles, with a wave for each. It has LINE_BLOCKS
// blocks for every tile, and the tiles that share some lines deal them out among their waves.
struct Lines {
  u32 first, step;   // this wave's lines
  u32 first_slot;    // of the tiles that share them

  DEVICE Lines(const Tile& tile, const Axis& along, int extent) {
    constexpr u32 WAVES_EACH = LINE_BLOCKS * LINE_THREADS / WAVE;
    const u32 sharers = ceil_div<i64>(greater<i64>(along.size, 1), extent);
    const u32 wave = block_id() % LINE_BLOCKS * (LINE_THREADS / WAVE) + wave_id();
    first = along.index < sharers ? lesser<u32>(along.index, ROWS + COLS) * WAVES_EACH + wave : ROWS + COLS;
    step = lesser<u32>(sharers, ROWS + COLS) * WAVES_EACH;
    first_slot = tile.slot - along.index * along.slot_step;
  }
};

DEVICE bool find_own_tile(const Problems& problems, Tile& tile) {
  return find_tile(problems, block_id() / LINE_BLOCKS / CLUSTER, block_id() / LINE_BLOCKS % CLUSTER, tile);
}
