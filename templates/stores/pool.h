// A quantised result's blocks run along the kernel's rows, across the warps of one or two consumers: a team. The team
// turns its sums over in LDS, STRIP_ROWS of the result's rows at a time, so that neighbouring lanes hold a block.
struct Pool {
  static constexpr u32 TEAM = STRIP_COLS / (ROW_ATOMS * 64) * 128, PITCH = STRIP_COLS + 4;
  static constexpr u32 ROW_RUNS = STRIP_COLS / WIDE_RUN, RUNS = STRIP_ROWS * ROW_RUNS, PASSES = ceil_div(RUNS, TEAM);
  u32 team;

  // The padding spreads a warp's writes over the banks, and the swizzle of 16-byte chunks its reads.
  DEVICE char* at(int product, u32 row, u32 col) const {
    const u32 line = (team * PRODUCTS + product) * STRIP_ROWS + row;
    return lds + STORE_OFFSET + (line * PITCH + (col ^ col / 32 % 4 * 4)) * sizeof(Sum);
  }
  DEVICE void meet() const { asm volatile("bar.sync %0, %1;" ::"r"(12 + team), "n"(TEAM) : "memory"); }

  DEVICE void write(const Sums& sums, const Wave& wave, int top) const {
    UNROLL for (int turn = 0; turn < PRODUCTS * ROW_ATOMS; ++turn)
      UNROLL for (int row = 0; row < lesser(STRIP_ROWS, COLS - top); row += ATOM_COLS)
        UNROLL for (int e = 0; e < 4; ++e) {
          const int p = turn / ROW_ATOMS, i = turn % ROW_ATOMS;
          const u32 col = wave.row % STRIP_COLS + i * ROW_PITCH + sum_row(wave.lane, e);
          *(Sum*)at(p, row + sum_col(wave.lane, e), col) = sums[p][i][(top + row) / ATOM_COLS][e];
        }
  }
  DEVICE void read(Run<WIDE_RUN>& run, u32 row, u32 col) const {
    UNROLL for (int p = 0; p < PRODUCTS; ++p)
      UNROLL for (int e = 0; e < WIDE_RUN; e += 4) {
        const auto chunk = Pack<Sum, 4>::load(at(p, row, col + e));
        UNROLL for (int c = 0; c < 4; ++c) run[p][e + c] = chunk[c];
      }
  }
};

DEVICE void store_shuffle(const Sums& sums, const Wave& wave, const Output& output) {
  const Pool pool{wave.id * WAVE / Pool::TEAM};
  const u32 own = thread_id() % Pool::TEAM, left = wave.row / STRIP_COLS * STRIP_COLS;
  const auto row = [&](u32 pass) { return (pass * Pool::TEAM + own) / Pool::ROW_RUNS; };
  const auto col = [&](u32 pass) { return (pass * Pool::TEAM + own) % Pool::ROW_RUNS * WIDE_RUN; };
  UNROLL for (int top = 0; top < COLS; top += STRIP_ROWS) {
    if (top >= output.tile.rows) break;
    Output::Operands<WIDE_RUN> operands[Pool::PASSES];
    Run<WIDE_RUN> runs[Pool::PASSES];
    UNROLL for (u32 pass = 0; pass < Pool::PASSES; ++pass)
      operands[pass] = output.load<WIDE_RUN>(top + row(pass), left + col(pass));
    pool.write(sums, wave, top);
    pool.meet();
    UNROLL for (u32 pass = 0; pass < Pool::PASSES; ++pass)
      pool.read(runs[pass], row(pass) % STRIP_ROWS, col(pass));
    pool.meet();
    UNROLL for (u32 pass = 0; pass < Pool::PASSES; ++pass)
      if (Pool::RUNS % Pool::TEAM == 0 || row(pass) < STRIP_ROWS)
        output.put<WIDE_RUN>(top + row(pass), left + col(pass), runs[pass], operands[pass]);
  }
}
