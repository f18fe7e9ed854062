// Each wave passes its sums through its own part of LDS, STRIP_ROWS x STRIP_COLS at a time, and reads them back so that
// every lane has WIDE_RUN neighbours and a wave's stores fill whole cache lines.
struct Strip {
  static constexpr u32 CHUNKS = STRIP_COLS / 4, BYTES = STRIP_ROWS * STRIP_COLS * sizeof(Sum);
  char* base;

  // 16-byte chunks are XOR-swizzled, so that neither a column nor every second chunk of a row shares a bank.
  DEVICE char* at(u32 row, u32 col) const {
    return base + (row * CHUNKS + (col / 4 ^ col / 32 ^ row) % CHUNKS) * 16 + col % 4 * sizeof(Sum);
  }
};

template <class Sink> DEVICE void store_shuffle(const Sums& sums, const Wave& wave, const Sink& sink) {
  constexpr int DOWN = STRIP_ROWS / ATOM_ROWS, ACROSS = STRIP_COLS / ATOM_COLS;
  constexpr int WRITE = lesser(RUN, 4), READ = lesser(WIDE_RUN, 4);
  constexpr u32 ROW_RUNS = STRIP_COLS / WIDE_RUN, RUNS = STRIP_ROWS * ROW_RUNS, PASSES = ceil_div<u32>(RUNS, WAVE);
  using Operands = typename Sink::template Operands<WIDE_RUN>;
  const Strip strip{lds + STORE_OFFSET + wave.id * Strip::BYTES};
  const auto strip_row = [&](u32 pass) { return (pass * WAVE + wave.lane) / ROW_RUNS; };
  const auto strip_col = [&](u32 pass) { return (pass * WAVE + wave.lane) % ROW_RUNS * WIDE_RUN; };

  UNROLL for (int top = 0; top < ROW_ATOMS; top += DOWN)
    UNROLL for (int left = 0; left < COL_ATOMS; left += ACROSS) {
      const u32 row = wave.row + top * ROW_PITCH, col = wave.col + left * ATOM_COLS;
      Operands operands[PASSES];
      if constexpr (WHOLE_RUNS) {
        UNROLL for (u32 pass = 0; pass < PASSES; ++pass)
          operands[pass] = sink.template load<WIDE_RUN>(row + strip_row(pass), col + strip_col(pass));
      }

      UNROLL for (int i = 0; i < DOWN; ++i)
        UNROLL for (int j = 0; j < ACROSS; ++j)
          UNROLL for (int r = 0; r < ATOM_ROWS * ATOM_COLS / WAVE; r += WRITE) {
            Sum run[WRITE];
            UNROLL for (int e = 0; e < WRITE; ++e) run[e] = sums[top + i][left + j][r + e];
            narrow_all<Sum>(run).store(
                strip.at(i * ATOM_ROWS + sum_row(wave.lane, r), j * ATOM_COLS + sum_col(wave.lane, r)));
          }
      sync_wave();

      const auto finish = [&](u32 pass, const Operands& loaded) {
        if (RUNS % WAVE != 0 && strip_row(pass) >= STRIP_ROWS) return;
        Sum run[WIDE_RUN];
        UNROLL for (int e = 0; e < WIDE_RUN; e += READ) {
          const auto chunk = Pack<Sum, READ>::load(strip.at(strip_row(pass), strip_col(pass) + e));
          UNROLL for (int c = 0; c < READ; ++c) run[e + c] = chunk[c];
        }
        sink.put(row + strip_row(pass), col + strip_col(pass), run, loaded);
      };
      if constexpr (WHOLE_RUNS) {
        UNROLL for (u32 pass = 0; pass < PASSES; ++pass) finish(pass, operands[pass]);
      } else {
        // Ragged runs take much code, so one copy of it serves every pass.
        _Pragma("unroll 1") for (u32 pass = 0; pass < PASSES; ++pass)
          finish(pass, sink.template load<WIDE_RUN>(row + strip_row(pass), col + strip_col(pass)));
      }
      sync_wave();
    }
}
