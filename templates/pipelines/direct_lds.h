// Loads go from global memory straight to LDS. The hardware lays a wave's bytes side by side, so the swizzle is applied
// to the address that each lane reads. An operand that must be transposed or changed still passes through registers,
// and so does the first K tile, which may need zeros.
template <class Side> struct DirectLoader : Loader<Side> {
  static constexpr bool DIRECT =
      Side::K_MAJOR && !Side::TRANSFORMED && SAME<typename Side::Stored, typename Side::Element>;
  static constexpr u32 BYTES = Side::EXTENT * ROW_BYTES, ROUND = LOADERS * DIRECT_BYTES;
  static constexpr u32 ROUNDS = ceil_div(BYTES, ROUND);
  u32 sources[ROUNDS];

  DEVICE DirectLoader(const Tile& tile, Panel<typename Side::Stored> panel, int last_step, u32 thread)
      : Loader<Side>(tile, panel, last_step, thread) {
    UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 place = round * ROUND + thread * DIRECT_BYTES, row = place / ROW_BYTES;
      sources[round] = this->cursor.template offset<1>(row, 0) + (place % ROW_BYTES ^ Side::twist(row) * 16);
    }
  }

  DEVICE void start(char* buffer, u32 wave) {
    if constexpr (DIRECT) {
      UNROLL for (u32 round = 0; round < ROUNDS; ++round) {
        const u32 place = round * ROUND + wave * WAVE * DIRECT_BYTES;
        const char* from = this->cursor.at(sources[round]);
        if ((round + 1) * ROUND <= BYTES || place < BYTES) load_to_lds(buffer + Side::OFFSET + place, from);
      }
    } else {
      this->template fetch<false>();
    }
  }
  DEVICE void finish(char* buffer) {
    if constexpr (!DIRECT) this->stash(buffer);
  }
};

DEVICE void accumulate(Total& sums, const Tile& tile, int first, int steps, const Wave& wave) {
  All<DirectLoader> loaders(tile, first + steps - 1, thread_id());
  loaders.fetch_first();
  loaders.stash(lds);
  sync_block();
  u32 current = 0;
  while (--steps > 0) {
    const u32 next = BUFFER_BYTES - current;
    loaders.start_next(lds + next, wave.id);
    keep_order();
    multiply_tile(sums, lds + current, wave);
    keep_order();
    loaders.finish(lds + next);
    wait_for_loads_to_lds();
    sync_block();
    current = next;
  }
  multiply_tile(sums, lds + current, wave);
  sync_block();
}
