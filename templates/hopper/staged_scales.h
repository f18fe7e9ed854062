// A load of scales would queue behind TMA's traffic for longer than a step lasts. So warps of their own copy them into
// each stage, as far ahead as the operands: one for each row and each column, or just one where a side's are uniform.
template <class Grid, int EXTENT, int OFFSET> struct StagedScales {
  const f32* place;

  DEVICE StagedScales(const Ring& ring)
      : place((const f32*)(lds + SCALES_OFFSET) + ring.index * (ROWS + COLS) + OFFSET) {}
  DEVICE f32 at(int row, int) const { return place[Grid::IS_UNIFORM ? 0 : row]; }
  DEVICE void fill(const Grid& grid, int step, int lane) const {
    constexpr int COUNT = Grid::IS_UNIFORM ? 1 : EXTENT;
    UNROLL for (int row = lane; row - lane < COUNT; row += WAVE)
      if (row < COUNT)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                     ::"r"(lds_address((const char*)(place + row))), "l"(grid.address(row, step)) : "memory");
  }
};
using LeftScales = StagedScales<decltype(Tile::left_scales), ROWS, 0>;
using RightScales = StagedScales<decltype(Tile::right_scales), COLS, ROWS>;

// Each lane arrives at the stage's barrier once its copies have landed. `stages` includes any after the K steps.
// One warp would take longer over a stage than the consumers do, so the stages are dealt out among several.
DEVICE void produce_scales(const Tile& tile, Ring& ring, int first, int steps, int stages, u32 warp, int lane) {
  for (int i = 0; i < stages; ++i, ring.advance()) {
    if (ring.index % SCALE_WARPS != warp) continue;
    ring.empty().wait(ring.phase ^ 1);
    if (i < steps && tile.rows > 0 && tile.cols > 0) {
      LeftScales(ring).fill(tile.left_scales, first + i, lane);
      RightScales(ring).fill(tile.right_scales, first + i, lane);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full().address) : "memory");
  }
}
