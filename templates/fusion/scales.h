// What one K step's sums are multiplied by before they are added. Sums that share a row or a column share the load.
struct Scales {
  static constexpr int LANE_SUMS = ATOM_ROWS * ATOM_COLS / WAVE;
  f32 down[ROW_ATOMS][LANE_SUMS], across[COL_ATOMS][LANE_SUMS];

  template <class Down, class Across> DEVICE Scales(const Down& left, const Across& right, const Wave& wave, int step) {
    UNROLL for (int e = 0; e < LANE_SUMS; ++e) {
      UNROLL for (int i = 0; i < ROW_ATOMS; ++i)
        down[i][e] = left.at(wave.row + i * ROW_PITCH + sum_row(wave.lane, e), step);
      UNROLL for (int j = 0; j < COL_ATOMS; ++j)
        across[j][e] = right.at(wave.col + j * ATOM_COLS + sum_col(wave.lane, e), step);
    }
  }

  // For the i-th row of atoms.
  DEVICE void add(Atom (&sums)[COL_ATOMS], const Atom (&recent)[COL_ATOMS], int i) const {
    UNROLL for (int j = 0; j < COL_ATOMS; ++j)
      UNROLL for (int e = 0; e < LANE_SUMS; ++e) sums[j][e] += recent[j][e] * (down[i][e] * across[j][e]);
  }
};
