// Each lane stores the runs that it holds. The sink is the Output, or the Partial of a tile that another kernel
// finishes.
template <class Sink> DEVICE void store_direct(const Sums& sums, const Wave& wave, const Sink& sink) {
  constexpr int RUNS = ATOM_ROWS * ATOM_COLS / WAVE / RUN;
  UNROLL for (int i = 0; i < ROW_ATOMS; ++i)
    UNROLL for (int j = 0; j < COL_ATOMS; ++j) {
      const auto row = [&](int r) { return wave.row + i * ROW_PITCH + sum_row(wave.lane, r * RUN); };
      const auto col = [&](int r) { return wave.col + j * ATOM_COLS + sum_col(wave.lane, r * RUN); };
      typename Sink::template Operands<RUN> operands[RUNS];
      UNROLL for (int r = 0; r < RUNS; ++r) operands[r] = sink.template load<RUN>(row(r), col(r));
      UNROLL for (int r = 0; r < RUNS; ++r) {
        Run<RUN> run;
        take(run, sums, i, j, r * RUN);
        sink.template put<RUN>(row(r), col(r), run, operands[r]);
      }
      keep_order();  // or the compiler hoists every atom's loads, and runs out of registers
    }
}
