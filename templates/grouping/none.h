// One problem, or a batch of like ones.
using Problems = Problem;

DEVICE bool find_tile(const Problem& p, u32 index, u32 rank, Tile& tile) {
  const u32 tiles_m = ceil_div(p.m, SPAN_M), tiles_n = ceil_div(p.n, SPAN_N), each = tiles_m * tiles_n;
  const Place place = place_in_bands(index % each, tiles_m, tiles_n);
  tile = tile_at(p, index / each, place.down * SPAN_M + rank_m(rank), place.across * SPAN_N + rank_n(rank), p.m);
  return true;
}
