// The blocks that split a tile's K add their sums through shared memory. Each lays its own out where its stages were,
// row by row as the output runs. Each then takes a share of the rows, reads them from every block in a fixed order,
// and applies the epilogue. A cluster's blocks are resident together, so none can wait for ever.
struct ClusterSums {
  static constexpr int FINISHERS = 128 * CONSUMERS, ROW_RUNS = (FLIPPED ? ROWS : COLS) / REDUCE_RUN;
  static constexpr int BATCH = CONSUMERS > 2 || PRODUCTS > 1 ? 2 : 4;  // runs that a thread has in flight
  static constexpr u32 NONE = ~0u;
  using Part = Pack<Sum, REDUCE_RUN>;

  static DEVICE u32 offset(int product, u32 row, u32 col) {
    return ((product * (FLIPPED ? COLS : ROWS) + row) * SUMS_PITCH + col) * sizeof(Sum);
  }

  // Every thread of the cluster comes here once. The fences order shared memory alone, which costs nothing.
  static DEVICE void meet() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else  // which has no such fences
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
#endif
  }

  static DEVICE void publish(const Sums& sums, const Wave& wave) {
    asm volatile("bar.sync 8, %0;" ::"n"(FINISHERS) : "memory");  // no wgmma still reads a stage
    UNROLL for (int turn = 0; turn < PRODUCTS * ROW_ATOMS; ++turn)
      UNROLL for (int j = 0; j < COL_ATOMS; ++j)
        UNROLL for (int e = 0; e < 4; e += 2) {
          const int p = turn / ROW_ATOMS, i = turn % ROW_ATOMS;
          const u32 row = wave.row + i * ROW_PITCH + sum_row(wave.lane, e), col = j * ATOM_COLS + sum_col(wave.lane, e);
          const Sum pair[2] = {sums[p][i][j][e], sums[p][i][j][e + 1]};
          if constexpr (FLIPPED) {
            UNROLL for (int c = 0; c < 2; ++c) *(Sum*)(lds + offset(p, col + c, row)) = pair[c];
          } else {
            narrow_all<Sum>(pair).store(lds + offset(p, row, col));
          }
        }
    meet();
  }

  static DEVICE Part read(u32 place, u32 rank) {
    Part part;
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; "
                 "ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [at]; }"
                 : "=r"(part.words[0]), "=r"(part.words[1]), "=r"(part.words[2]), "=r"(part.words[3])
                 : "r"(lds_address(lds) + place), "r"(rank));
    return part;
  }

  // Asks for the parts of up to MOST splits before it adds the first. A block's own come the much shorter way.
  template <u32 MOST>
  static DEVICE void add(Run<REDUCE_RUN> (&sums)[BATCH], const u32 (&at)[BATCH], u32 own, u32 splits, u32 rank) {
    UNROLL for (int p = 0; p < PRODUCTS; ++p) {
      Part parts[BATCH][MOST] = {};
      UNROLL for (int b = 0; b < BATCH; ++b)
        UNROLL for (u32 split = 0; split < MOST; ++split) {
          if (split >= splits || at[b] == NONE) continue;
          if (split == own) parts[b][split] = Part::load(lds + at[b] + offset(p, 0, 0));
          else parts[b][split] = read(at[b] + offset(p, 0, 0), split * CLUSTER + rank);
        }
      UNROLL for (int b = 0; b < BATCH; ++b)
        UNROLL for (int i = 0; i < REDUCE_RUN; ++i) {
          sums[b][p][i] = parts[b][0][i];
          UNROLL for (u32 split = 1; split < MOST; ++split) sums[b][p][i] += parts[b][split][i];
        }
    }
  }

  static DEVICE void finish(const Tile& tile, u32 split, u32 splits, u32 rank) {
    const Output output{tile};
    const u32 inside = tile.cols > 0 ? greater(tile.rows, 0) * ROW_RUNS : 0;
    const u32 runs = QUANTISES ? ceil_div<u32>(inside, WAVE) * WAVE : inside;  // whole warps find the scales
    const u32 share = ceil_div<u32>(runs, splits * WAVE) * WAVE, last = lesser(runs, (split + 1) * share);
    _Pragma("unroll 1") for (u32 first = split * share + thread_id(); first < last; first += BATCH * FINISHERS) {
      const auto row = [&](int b) { return (first + b * FINISHERS) / ROW_RUNS; };
      const auto col = [&](int b) { return (first + b * FINISHERS) % ROW_RUNS * REDUCE_RUN; };
      Output::Operands<REDUCE_RUN> operands[BATCH];
      u32 at[BATCH];
      UNROLL for (int b = 0; b < BATCH; ++b) {
        operands[b] = output.load<REDUCE_RUN>(row(b), col(b));
        at[b] = first + b * FINISHERS < last ? offset(0, row(b), col(b)) : NONE;
      }
      Run<REDUCE_RUN> sums[BATCH];
      if (splits <= 2) add<2>(sums, at, split, splits, rank);
      else if (CLUSTER > 1 || splits <= 4) add<4>(sums, at, split, splits, rank);
      else add<8>(sums, at, split, splits, rank);
      UNROLL for (int b = 0; b < BATCH; ++b)
        if (at[b] != NONE) output.put<REDUCE_RUN>(row(b), col(b), sums[b], operands[b]);
    }
  }
};
