#include "work.h"

#include <cmath>

namespace gemmery::internal {

Work lay_out(const Traits& kernel, const Request& request, double fill) {
  using std::ceil, std::floor;
  const Demands& demands = request.operation.demands;
  const Tensor &a = request.operation.tensors[0], &b = request.operation.tensors[1];
  const double cluster = kernel.cluster_m * kernel.cluster_n;
  double tiles = 0, steps = 0, row_tiles = 0, col_tiles = 0, rows = 0, cols = 0, matrices = 0;
  double a_bytes = 0, b_bytes = 0, elements = 0, edge_rows = 0, edge_cols = 0;
  for (const Values& group : request.groups) {
    double m = double(group[M]), batch = double(group[BATCH]);
    const double n = double(group[N]), k = double(group[K]);
    double down = ceil(m / (kernel.tile_m * kernel.cluster_m)) * kernel.cluster_m;
    const double across = ceil(n / (kernel.tile_n * kernel.cluster_n)) * kernel.cluster_n;
    edge_rows = minimum(down * kernel.tile_m - m, kernel.tile_m);
    edge_cols = minimum(across * kernel.tile_n - n, kernel.tile_n);
    if (demands.packed != 0) {  // The offsets are on the device. On average a group's last tile is half empty.
      batch = minimum(batch, m);
      down = maximum(down + floor(batch / 2) * kernel.cluster_m, batch * kernel.cluster_m);
      edge_rows = kernel.tile_m / 2;
    } else {
      down = batch * down, m = batch * m;
    }
    tiles += down * across;
    steps += down * across * ceil(k / kernel.tile_k);
    row_tiles += down, col_tiles += batch * across;
    rows += m, cols += batch * n, matrices += batch, elements += m * n;
    a_bytes += m * k * demands.a_size;
    b_bytes += (group[b.slot + STRIDE_G] ? batch : 1) * n * k * demands.b_size;
  }

  tiles = maximum(tiles, 1), row_tiles = maximum(row_tiles, 1), col_tiles = maximum(col_tiles, 1);
  const double depth = maximum(ceil(steps / tiles), 1);
  // Large clusters leave some units over.
  const double units = where(cluster > 2, maximum(double(multiply(request.units, 10) / 11), 1), double(request.units));
  double splits = double(request.splits);
  if (!request.splits) splits = minimum(maximum(floor(units * fill / tiles), 2), MOST_SPLITS);
  splits = where(kernel.split_k, minimum(splits, depth), 1);

  // Stream-K takes full rounds of tiles whole, and deals out the steps of the rest.
  const double slots = units * kernel.resident;
  const double rounds = floor(tiles / slots);
  const double shared = tiles - rounds * slots;
  const double staggered = kernel.stream_k * ceil(shared * depth / units);
  const double blocks = where(kernel.stream_k, minimum(slots, tiles * depth), tiles * splits);
  const double pieces = where(kernel.stream_k, (rounds + 2 * (shared > 0)) * kernel.resident, ceil(blocks / units));
  const double partials =
      kernel.split_k * blocks + kernel.stream_k * (shared > 0) * (minimum(blocks, shared * depth) + shared);

  rows = rows / row_tiles, cols = cols / col_tiles;
  const double a_row = kernel.tile_k * demands.a_size, b_row = kernel.tile_k * demands.b_size;
  const auto [a_aligned, a_pitch] = row_alignment(request, a);
  const auto [b_aligned, b_pitch] = row_alignment(request, b);
  const double a_copied = kernel.copies * (a_aligned < 16), b_copied = kernel.copies * (b_aligned < 16);

  Work work{};
  work.units = units;
  work.splits = splits;
  work.blocks = blocks;
  work.tiles = tiles;
  work.depth = depth;
  work.pieces = pieces;
  work.together = minimum(kernel.resident, pieces);
  work.steps = where(kernel.stream_k, rounds * kernel.resident * depth + staggered, pieces * ceil(depth / splits));
  work.staggered = staggered;
  work.partials = partials;
  work.addends = partials / where(kernel.stream_k, maximum(shared, 1), tiles);
  work.down = maximum(row_tiles / maximum(matrices, 1), 1);
  work.across = maximum(col_tiles / maximum(matrices, 1), 1);
  work.area = rows * cols;
  work.a_inside = rows * a_row;
  work.b_inside = cols * b_row;
  work.a_outside = (kernel.tile_m - rows) * a_row;
  work.b_outside = (kernel.tile_n - cols) * b_row;
  work.a_edge = edge_rows * a_row;
  work.b_edge = edge_cols * b_row;
  work.a_straddles = (double(a_pitch) < CACHE_LINE) * (1 - a_copied);
  work.b_straddles = (double(b_pitch) < CACHE_LINE) * (1 - b_copied);
  work.a_bytes = a_bytes;
  work.b_bytes = b_bytes;
  work.elements = elements;
  work.copied_bytes = a_bytes * a_copied + b_bytes * b_copied;
  return work;
}

}  // namespace gemmery::internal
