// One K tile at a time: load it, publish it, multiply it. Only other blocks hide the wait for memory.
DEVICE void accumulate(Total& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  Loaders loaders(tile, first + steps - 1, thread_id());
  loaders.fetch_first();
  for (;;) {
    loaders.stash(lds);
    sync_block();
    multiply_tile(sums, lds, wave);
    sync_block();
    if (--steps == 0) break;
    keep_order();
    loaders.fetch_next();
  }
}
