// Two LDS buffers: the next K tile is written to one while this tile is read from the other, so a step has one barrier.
DEVICE void accumulate(Total& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  Loaders loaders(tile, first + steps - 1, thread_id());
  loaders.fetch_first();
  loaders.stash(lds);
  sync_block();
  u32 current = 0;
  while (--steps > 0) {
    loaders.fetch_next();
    keep_order();
    multiply_tile(sums, lds + current, wave);
    keep_order();
    current = BUFFER_BYTES - current;
    loaders.stash(lds + current);
    sync_block();
  }
  multiply_tile(sums, lds + current, wave);
  sync_block();
}
