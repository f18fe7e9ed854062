#include "cost.h"

#include <cmath>

#include "work.h"

namespace gemmery::internal {
namespace {

// The greater of two times that overlap, and up to 9% more where they are alike: their 8-norm.
double bound(double one, double other) {
  one = one * one, other = other * other;
  one = one * one, other = other * other;
  return std::sqrt(std::sqrt(std::sqrt(one * one + other * other)));
}

// One K step on one unit.
double step_clocks(const Traits& kernel, const Work& work, const Constants& c) {
  const double outside = (work.a_outside + work.b_outside) * where(kernel.tma, c.outside, 1);
  const double edge = (work.a_edge + work.b_edge) * (c.edge * kernel.tma) / work.pieces;
  double load = (work.a_inside + work.b_inside + outside + edge) / c.load_rate;
  load = load * (1 + c.crowded_load * (2 * work.blocks > work.units)) * where(kernel.any_inputs, c.unaligned_load, 1);
  double multiply =
      kernel.multiply * (c.multiply + c.tiled_multiply * (1 - kernel.tma)) + c.convert * kernel.conversions;
  multiply = maximum(multiply, c.chain * kernel.chain);
  const double unhidden = c.unhidden * (1 - kernel.overlap) / work.together * minimum(multiply, load);
  const double longest = bound(bound(multiply, load), c.latency / (kernel.ahead * work.together));
  return longest + unhidden + c.step + c.cluster_step * kernel.clustered;
}

// What one step's loads cost all the blocks that share their way to L2.
double traffic_clocks(const Traits& kernel, const Work& work, const Constants& c) {
  const double a = work.a_inside * (1 + c.straddle * work.a_straddles) * where(kernel.cluster_n > 1, c.a_multicast, 1);
  const double b = work.b_inside * (1 + c.straddle * work.b_straddles) * where(kernel.cluster_m > 1, c.b_multicast, 1);
  const double loaded = (a + b * (c.b_shared + c.b_alone / work.down)) * (1 + c.split_traffic * kernel.split_k);
  const double filled = c.a_outside * work.a_outside + c.b_outside * work.b_outside + c.edge_traffic * work.a_edge;
  return (loaded + filled * kernel.tma) / c.l2_rate;
}

// The last one of the busiest unit, and all that its main loops do not hide.
struct Stores {
  double last, all;
};

Stores store_clocks(const Traits& kernel, const Demands& demands, const Work& work, const Constants& c, double step) {
  const double area = kernel.tile_m * kernel.tile_n;
  const double rate = where(kernel.tma_store, c.tma_rate, where(kernel.shuffle_store, c.shuffle_rate, c.direct_rate));
  double element = demands.written / rate * where(kernel.any_outputs, c.unaligned_store, 1);
  element = where(kernel.split_k, 4 * demands.products / c.split_rate, element);
  const double out = (area + c.clipped * (work.area - area)) * element * (1 + c.transposed_store * kernel.transposed);
  double formula =
      c.arithmetic * demands.arithmetic + demands.read * where(kernel.staged, c.staged_read, c.gathered_read);
  formula = formula * area * (1 - kernel.split_k) * where(kernel.waves <= 4, c.lone_epilogue, 1);
  const double search = c.group_search * demands.packed;
  const double store = c.piece + search + out + formula;
  const double beside = c.pingpong_piece + c.pingpong_exposed * maximum(store - work.steps / work.pieces * step, 0);
  const double deferred = c.deferred_piece + search + c.deferred_store * out + formula;
  const double earlier = where(kernel.pingpong, beside, where(kernel.defers_store, deferred, store));
  return {store / work.together, (store + (work.pieces - 1) * earlier) / work.together};
}

double other_kernel_clocks(const Traits& kernel, const Demands& demands, const Work& work, const Constants& c,
                           double bandwidth) {
  double starts = c.second_kernel * (kernel.finishes_lines + (work.partials > 0));
  starts = starts + c.copy_check * kernel.copies + c.copy_kernel * (work.copied_bytes > 0);
  const double partials = work.partials * work.area * (4 * demands.products / c.partial_rate) / work.units;
  const double adding = work.addends * (c.split + c.transposed_split * kernel.transposed);
  return starts + partials + adding +
         (c.copy * work.copied_bytes + c.norm * work.elements * kernel.normalises) / bandwidth;
}

}  // namespace

double price(const Traits& kernel, const Demands& demands, const Work& work, const Target& target) {
  const Constants& c = target.constants;
  const double bandwidth = target.memory_gb_per_s / target.clock_ghz * c.bandwidth;
  const double inputs = work.a_bytes + work.b_bytes;
  const double spilled = inputs * inputs / (inputs * inputs + c.l2_bytes * c.l2_bytes);

  const double step = step_clocks(kernel, work, c);
  const double staggered = work.units * (work.a_inside / kernel.cluster_n + work.b_inside / kernel.cluster_m);
  const double average_steps = work.tiles * work.depth / work.units;
  double main_loop = work.steps * step + average_steps * traffic_clocks(kernel, work, c);
  main_loop = main_loop + work.staggered * maximum(staggered * (spilled * c.staggered / bandwidth) - step, 0);
  const auto [last_store, stores] = store_clocks(kernel, demands, work, c, step);

  const double again = c.reread_a * spilled * minimum(work.pieces - 1, work.across - 1);
  const double weights = where(work.down > kernel.cluster_m, 1 + c.reread_b, 1 - c.streamed * kernel.streams_b);
  const double results = work.elements * (demands.written * c.write + demands.read);
  double memory = (work.a_bytes * (1 + again) + work.b_bytes * weights + results) / bandwidth;
  memory = memory * (1 + c.idle * (1 - average_steps / work.steps));

  double start = c.launch + c.cluster_launch * kernel.clustered;
  start = start + c.ramp * minimum(kernel.ahead, work.steps) * (work.a_inside + work.b_inside);
  const double tail = c.tail * (last_store + step), others = other_kernel_clocks(kernel, demands, work, c, bandwidth);
  const double total = start + bound(main_loop + stores - tail, memory) + tail + others;
  return total / (target.clock_ghz * 1e9);
}

}  // namespace gemmery::internal
