// Loads go from global memory straight to LDS. The hardware lays a wave's bytes side by side, so the swizzle is applied
// to the address that each lane reads. An operand that must be transposed or converted still passes through registers,
// and so does the first K tile, which may need zeros.
template <class Side> struct DirectLoader : Loader<Side> {
  static constexpr bool DIRECT = Side::K_MAJOR && SAME<typename Side::Stored, typename Side::Element>;
  static constexpr u32 BYTES = Side::EXTENT * ROW_BYTES, ROUND = LOADERS * DIRECT_BYTES, ROUNDS = ceil_div(BYTES, ROUND);
  u32 sources[ROUNDS];

  DEVICE DirectLoader(Cursor<typename Side::Stored> start, u32 thread) : Loader<Side>(start, thread) {
    UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 place = round * ROUND + thread * DIRECT_BYTES, row = place / ROW_BYTES;
      sources[round] = start.template offset<1>(row, 0) + (place % ROW_BYTES ^ Side::twist(row) * 16);
    }
  }

  DEVICE void start(char* buffer, u32 wave) {
    if constexpr (DIRECT) {
      UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
        const u32 place = round * ROUND + wave * WAVE * DIRECT_BYTES;
        if ((round + 1) * ROUND <= BYTES || place < BYTES)
          load_to_lds(buffer + Side::OFFSET + place, this->cursor.at(sources[round]));
      }
    } else {
      this->template fetch<false>();
    }
  }
  DEVICE void finish(char* buffer) const {
    if constexpr (!DIRECT) this->stash(buffer);
  }
};
using DirectLoaders = Both<DirectLoader<Left>, DirectLoader<Right>>;

// Unless it knows that the buffers are apart, the compiler waits for the loads to one before it reads the other.
DEVICE void step(Sums& sums, DirectLoaders& loaders, const char* __restrict__ current, char* __restrict__ next,
                 const Wave& wave) {
  loaders.advance();
  loaders.left.start(next, wave.id);
  loaders.right.start(next, wave.id);
  keep_order();
  multiply_tile(sums, current, wave);
  keep_order();
  loaders.left.finish(next);
  loaders.right.finish(next);
}

DEVICE void accumulate(Sums& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  DirectLoaders loaders(tile, first + steps - 1, thread_id());
  loaders.fetch_first();
  loaders.stash(lds);
  sync_block();
  u32 current = 0;
  while (--steps > 0) {
    step(sums, loaders, lds + current, lds + (BUFFER_BYTES - current), wave);
    current = BUFFER_BYTES - current;
    wait_for_loads_to_lds();
    sync_block();
  }
  multiply_tile(sums, lds + current, wave);
  sync_block();
}
