// Groups whose rows are packed one after another: group g ends at row offsets[g], and has its own B.
using Problems = Problem;

// Offsets are clamped, so whatever they hold, no tile reaches outside the tensors.
DEVICE i64 group_start(const Problem& p, u32 g) {
  return g ? lesser<i64>(greater(p.offsets[(g - 1) * p.offsets_g], 0), p.m) : 0;
}

// Group g's rows of tiles are numbered from start / SPAN_M + g. That leaves room for each group's ragged last row and
// needs no running total, so a binary search on the offsets finds a tile's group. The numbers left over hold no tile.
DEVICE u32 first_row(const Problem& p, u32 g) { return u32(group_start(p, g)) / u32(SPAN_M) + g; }

DEVICE bool find_tile(const Problem& p, u32 index, u32 rank, Tile& tile) {
  const u32 tiles_n = ceil_div(p.n, SPAN_N), row = index / tiles_n;
  u32 g = 0;
  for (u32 past = p.batch; past - g > 1;) {
    const u32 middle = (g + past) / 2;
    if (first_row(p, middle) <= row) g = middle;
    else past = middle;
  }
  const i64 start = group_start(p, g), end = group_start(p, g + 1);
  const u32 tiles_m = ceil_div(greater<i64>(end - start, 0), SPAN_M), within = index - first_row(p, g) * tiles_n;
  if (within >= tiles_m * tiles_n) return false;
  const Place place = place_in_bands(within, tiles_m, tiles_n);
  tile = tile_at(p, g, start + place.down * SPAN_M + rank_m(rank), place.across * SPAN_N + rank_n(rank), end);
  return true;
}
