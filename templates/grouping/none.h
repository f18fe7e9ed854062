// One problem, or a batch of like ones.
using Problems = Problem;

DEVICE bool find_tile(const Problem& p, u32 index, u32 rank, Tile& tile) {
  const u32 each = tiles_along(p.m, SPAN_M) * tiles_along(p.n, SPAN_N), g = index / each;
  tile = tile_at(p, g, 0, p.m, g * each, index, rank);
  return true;
}
