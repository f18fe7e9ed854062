// One step's wgmmas are issued before the last step's are waited for, so the tensor cores never idle.
template <class Chore> DEVICE void consume(Sums& sums, Ring& ring, int steps, u32 first_row, Chore meanwhile) {
  Ring previous = ring;
  for (int step = 0; step < steps; ++step) {
    ring.wait_until_full();
    wgmma_begin();
    UNROLL for (u32 k = 0; k < TILE_K; k += PART_K)
      UNROLL for (int p = 0; p < PRODUCTS; ++p)
        UNROLL for (int i = 0; i < ROW_ATOMS; ++i)
          wgmma(sums[p][i], Boxes<Left>::descriptor(ring.stage(), p, first_row + i * 64, k),
                Boxes<Right>::descriptor(ring.stage(), p, 0, k), k > 0 || step > 0);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) previous.release();
    meanwhile();
    previous = ring;
    ring.advance();
  }
  ring.pass_turn();
  wgmma_wait<0>();
  hold(sums);
  if (steps > 0) previous.release();
}
