// An arrival at a barrier in another block, and a wait, that also order what was stored to that block's shared memory.
DEVICE void publish_at(const Barrier& barrier, u32 rank) {
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; "
               "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [at]; }"
               ::"r"(barrier.address), "r"(rank) : "memory");
}
DEVICE void wait_for_cluster(const Barrier& barrier, u32 phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; "
               "@!done bra again; }"
               ::"r"(barrier.address), "r"(phase) : "memory");
}

// A cluster holds whole rows, so a norm needs no second kernel. Each warp measures its part of its rows, and sends that
// to the same warp of every block. Successive tiles use two sets of places in turn, as a block may run one tile ahead.
struct RowExchange {
  struct alignas(8) Part { f32 mean, squares; };
  static constexpr u32 PARTS_BYTES = CLUSTER * ROWS * sizeof(Part), SENDERS = 8 * CLUSTER;  // a lane of each quad
  u32 tiles = 0;

  static DEVICE Barrier barrier(u32 wave, u32 set) {
    return {lds_address(lds) + EXCHANGE_BARRIERS + (2 * wave + set) * 8};
  }
  // In ping-pong, each consumer has a tile and so an area of its own.
  static DEVICE char* area(const Wave& wave) {
    return lds + EXCHANGE_OFFSET + (PINGPONG ? wave.id / 4 : 0) * (2 * PARTS_BYTES + ROWS * sizeof(Statistics));
  }
  static DEVICE Statistics* statistics(const Wave& wave) { return (Statistics*)(area(wave) + 2 * PARTS_BYTES); }

  DEVICE void measure(const Sums& sums, const Wave& wave, const Output& output, const Columns& columns,
                      i64 n, u32 rank) {
    Part* const parts = (Part*)(area(wave) + tiles % 2 * PARTS_BYTES);
    const Barrier landed = barrier(wave.id, tiles % 2);
    const auto row_of = [&](int r) { return wave.row + r / 2 * ROW_PITCH + sum_row(wave.lane, r % 2 * 2); };

    Tally tallies[2 * ROW_ATOMS];
    UNROLL for (int j = 0; j < COL_ATOMS; ++j) {
      const int col = j * ATOM_COLS + sum_col(wave.lane, 0);
      Output::Operands<2> shared;
      columns.fill(shared, j, wave.lane);
      UNROLL for (int r = 0; r < 2 * ROW_ATOMS; ++r) {
        Run<2> run;
        take(run, sums, r / 2, j, r % 2 * 2);
        auto operands = output.load<2, false>(row_of(r), col);
        Columns::copy(operands, shared);
        output.measure<2>(col, run, operands, tallies[r], j == 0);
      }
    }
    UNROLL for (int r = 0; r < 2 * ROW_ATOMS; ++r) {
      const Moments own = tallies[r].moments().merged_across<4>(wave.lane);
      for (u32 to = wave.lane % 4; to < CLUSTER; to += 4)
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; st.shared::cluster.v2.f32 [at], {%2, %3}; }"
                     ::"r"(lds_address((char*)(parts + rank * ROWS + row_of(r)))), "r"(to),
                       "f"(own.mean), "f"(own.squares) : "memory");
    }
    for (u32 to = wave.lane % 4; to < CLUSTER; to += 4) publish_at(landed, to);
    wait_for_cluster(landed, tiles++ / 2 % 2);

    for (int r = wave.lane % 4; r < 2 * ROW_ATOMS; r += 4) {
      const u32 row = row_of(r);
      Moments all{};
      UNROLL for (int from = 0; from < CLUSTER; ++from) {
        const Part part = parts[from * ROWS + row];
        all = all.merged({f32(lesser<i64>(n - from * COLS, COLS)), part.mean, part.squares});
      }
      statistics(wave)[row] = all.statistics();
    }
    sync_wave();
  }
};
