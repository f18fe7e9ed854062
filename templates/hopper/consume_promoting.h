// The tensor cores add fp8 products with fewer bits than f32 has. So each 128 steps of K are summed from zero there,
// and then added in f32, while another consumer keeps the tensor cores busy.
DEVICE void consume(Sums& sums, Ring& ring, int steps, u32 first_row, const Wave&) {
  Atom recent[COL_ATOMS];
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.full().wait(ring.phase);
    UNROLL for (u32 from = 0; from < TILE_K; from += 128)
      UNROLL for (int i = 0; i < ROW_ATOMS; ++i) {
        hold(recent);
        wgmma_begin();
        UNROLL for (u32 k = from; k < from + 128; k += PART_K)
          wgmma(recent, Boxes<Left>::descriptor(ring.stage(), first_row + i * 64, k),
                Boxes<Right>::descriptor(ring.stage(), 0, k), k != from);
        wgmma_commit();
        wgmma_wait<0>();
        hold(recent);
        if (from + 128 == TILE_K && i + 1 == ROW_ATOMS) ring.release();
        UNROLL for (int j = 0; j < COL_ATOMS; ++j)
          UNROLL for (int e = 0; e < 4; ++e) sums[i][j][e] += recent[j][e];
      }
  }
  ring.pass_turn();
}
