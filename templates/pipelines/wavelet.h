// The last waves of the block only load, and fill one LDS buffer while the others only multiply from the other.
// Both kinds pass steps + 1 barriers.
DEVICE void accumulate(Total& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  u32 current = 0;
  if (wave.id >= WAVES) {
    Loaders loaders(tile, first + steps - 1, thread_id() - WAVES * WAVE);
    loaders.fetch_first();
    for (; steps > 1; --steps, current = BUFFER_BYTES - current) {
      loaders.stash(lds + current);
      loaders.fetch_next();
      sync_block();
    }
    loaders.stash(lds + current);
    sync_block();
  } else {
    for (; steps > 0; --steps, current = BUFFER_BYTES - current) {
      sync_block();
      multiply_tile(sums, lds + current, wave);
    }
  }
  sync_block();
}
