// The 8-bit operand is read from the stage and converted in registers, from where wgmma can take its left operand.
// Two neighbours along K make one register.
DEVICE u32 converted_pair(const char* stage, u32 row, u32 k) {
  using Stored = Left::Stored;
  const auto at = [&](u32 depth) {
    const u32 offset = Boxes<Left>::offset(row, depth);
    return stage + (offset ^ offset / 128 % 8 * 16);
  };
  Pack<Stored, 2> pair{};
  if constexpr (Left::K_MAJOR) {
    pair = Pack<Stored, 2>::load(at(k));
  } else {
    UNROLL for (int i = 0; i < 2; ++i) pair.put(i, *(const Stored*)at(k + i));
  }
  return convert<Right::Stored>(pair).words[0];
}

// While one consumer converts, the other keeps the tensor cores busy.
DEVICE void consume(Sums& sums, Ring& ring, int steps, u32, const Wave& wave) {
  constexpr u32 PARTS = TILE_K / PART_K;
  for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.full().wait(ring.phase);
    UNROLL for (int i = 0; i < ROW_ATOMS; ++i) {
      u32 left[PARTS][4];
      UNROLL for (u32 part = 0; part < PARTS; ++part)
        UNROLL for (u32 r = 0; r < 4; ++r) {
          const u32 row = wave.row + i * 64 + wave.lane / 4 + r % 2 * 8, k = part * PART_K + r / 2 * 8 + wave.lane % 4 * 2;
          left[part][r] = converted_pair(lds + ring.index * BUFFER_BYTES, row, k);
          hold(left[part][r]);
        }
      wgmma_begin();
      UNROLL for (u32 part = 0; part < PARTS; ++part)
        wgmma(sums[i], left[part], Boxes<Right>::descriptor(ring.stage(), 0, part * PART_K), 1);
      wgmma_commit();
      wgmma_wait<0>();
      hold(sums[i]);
    }
    ring.release();
  }
  ring.pass_turn();
}
