// The next K tile travels to registers while this one is multiplied from LDS.
DEVICE void accumulate(Total& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  Loaders loaders(tile, first + steps - 1, thread_id());
  loaders.fetch_first();
  loaders.stash(lds);
  while (--steps > 0) {
    loaders.fetch_next();
    keep_order();
    sync_block();
    multiply_tile(sums, lds, wave);
    keep_order();
    sync_block();
    loaders.stash(lds);
  }
  sync_block();
  multiply_tile(sums, lds, wave);
  sync_block();
}
