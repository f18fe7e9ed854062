// Three K tiles are under way: one in the fragments, one going from registers to LDS and one coming from memory. Every
// access is issued between multiplies, which run right across both barriers:
//
//   opening multiplies   read the rest of this tile
//   barrier
//   middle multiplies    write the next tile to LDS, and fetch the one after it
//   barrier
//   closing multiplies   read the first slice of the next tile
constexpr int MULTIPLIES = SLICES * Slice::MULTIPLIES;
constexpr int SLICE_READS = Fragments<Left>::LDS_READS + Fragments<Right>::LDS_READS;
constexpr int LOADS = Left::COPIES * Loader<Left>::GLOBAL_LOADS + Right::COPIES * Loader<Right>::GLOBAL_LOADS;
constexpr int WRITES = Left::COPIES * Loader<Left>::LDS_WRITES + Right::COPIES * Loader<Right>::LDS_WRITES;
constexpr int OPENING = ceil_div(MULTIPLIES, 4), CLOSING = lesser(Slice::MULTIPLIES, MULTIPLIES / 5);
constexpr int MIDDLE = MULTIPLIES - OPENING - CLOSING;

// Multiplies number FROM to TO of a K tile, counted through its slices.
template <int FROM, int TO, int INDEX = 0> DEVICE void multiply_range(Sums& sums, const Slice (&slices)[SLICES]) {
  constexpr int BEFORE = INDEX * Slice::MULTIPLIES;
  slices[INDEX].multiply<FROM - BEFORE, TO - BEFORE>(sums);
  if constexpr (INDEX + 1 < SLICES) multiply_range<FROM, TO, INDEX + 1>(sums, slices);
}

// The TURN-th of TURNS even shares of TOTAL.
template <int TOTAL, int TURN, int TURNS> constexpr int SHARE = TOTAL * (TURN + 1) / TURNS - TOTAL * TURN / TURNS;

// Reads go early among their multiplies, so that they have landed when the barrier or the next slice needs them.
template <int READS, int AMONG, int TURN = 0> DEVICE void spread_reads() {
  constexpr int TURNS = greater(lesser(READS, AMONG * 3 / 4), 1);
  issue<LDS_READ, SHARE<READS, TURN, TURNS>>();
  issue<MULTIPLY, SHARE<AMONG * 3 / 4, TURN, TURNS> * ATOM_INSTRUCTIONS>();
  if constexpr (TURN + 1 < TURNS) spread_reads<READS, AMONG, TURN + 1>();
}

// Each write frees the registers that the load after it fills.
template <int TURN = 0> DEVICE void spread_writes_and_loads() {
  issue<LDS_WRITE, SHARE<WRITES, TURN, LOADS>>();
  issue<MULTIPLY, SHARE<MIDDLE, 2 * TURN, 2 * LOADS> * ATOM_INSTRUCTIONS>();
  issue<GLOBAL_LOAD, 1>();
  issue<MULTIPLY, SHARE<MIDDLE, 2 * TURN + 1, 2 * LOADS> * ATOM_INSTRUCTIONS>();
  if constexpr (TURN + 1 < LOADS) spread_writes_and_loads<TURN + 1>();
}

DEVICE void accumulate(Sums& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  Loaders loaders(tile, first + steps - 1, thread_id());
  loaders.fetch_first();
  loaders.stash(lds);
  if (steps > 1) loaders.fetch_next();
  sync_block();
  Slice slices[SLICES];
  slices[0].read(lds, wave, 0);
  while (--steps > 0) {
    UNROLL for (u32 index = 1; index < SLICES; ++index) slices[index].read(lds, wave, index);
    multiply_range<0, OPENING>(sums, slices);
    spread_reads<(SLICES - 1) * SLICE_READS, OPENING>();
    keep_order();
    sync_block();

    loaders.stash(lds);
    loaders.fetch_next(steps > 1);  // the last step fetches its own tile again, which is cheaper than a branch
    multiply_range<OPENING, OPENING + MIDDLE>(sums, slices);
    spread_writes_and_loads();
    keep_order();
    sync_block();

    slices[0].read(lds, wave, 0);
    multiply_range<OPENING + MIDDLE, MULTIPLIES>(sums, slices);
    spread_reads<SLICE_READS, CLOSING>();
    keep_order();
  }
  UNROLL for (u32 index = 1; index < SLICES; ++index) slices[index].read(lds, wave, index);
  multiply_range<0, MULTIPLIES>(sums, slices);
  sync_block();
}
