// The left operand is read from the stage, and converted or transformed in registers, from where wgmma can take it.
// Two neighbours along K make one register.
template <class Side> struct Converter {
  using Stored = typename Side::Stored;
  using Factor = Right::Stored;
  const Tile& tile;
  typename Side::template Fixed<2> fixed[ROW_ATOMS][2];
  u32 row, k;  // the lane's first

  DEVICE Converter(const Tile& own, const Wave& wave) : tile(own), row(wave.row + wave.lane / 4), k(wave.lane % 4 * 2) {
    if constexpr (Side::TRANSFORMED) {
      UNROLL for (int r = 0; r < 2 * ROW_ATOMS; ++r)
        fixed[r / 2][r % 2] = Side::template Fixed<2>::load(tile, row + r / 2 * 64 + r % 2 * 8, 0, 2);
    }
  }

  // The r-th register of a part of the i-th atom.
  DEVICE Pack<Factor, 2> pair(const char* stage, int i, u32 part, u32 r) const {
    const auto at = [&](u32 further) {
      const u32 offset = Boxes<Side>::offset(row + i * 64 + r % 2 * 8, depth(part, r) + further);
      return stage + (offset ^ (Side::K_MAJOR ? row : k + further) % 8 * 16);
    };
    Pack<Stored, 2> stored{};
    if constexpr (Side::K_MAJOR) {
      stored = Pack<Stored, 2>::load(at(0));
    } else {
      UNROLL for (int e = 0; e < 2; ++e) stored.put(e, *(const Stored*)at(e));
    }
    if constexpr (Side::TRANSFORMED) return Side::transform(tile, stored, fixed[i][r % 2], {});
    else return convert<Factor>(stored);
  }
  DEVICE u32 depth(u32 part, u32 r) const { return part * PART_K + r / 2 * 8 + k; }
};

// While one consumer converts, the others keep the tensor cores busy.
DEVICE void consume(Sums& sums, Ring& ring, const Tile& tile, int first, int steps, u32, const Wave& wave) {
  constexpr u32 PARTS = TILE_K / PART_K;
  const Converter<Left> converter(tile, wave);
  for (int step = first; step < first + steps; ++step, ring.advance()) {
    const int depth = lesser<i64>(tile.k - i64(step) * TILE_K, TILE_K);
    ring.wait_until_full();
    UNROLL for (int turn = 0; turn < PRODUCTS * ROW_ATOMS; ++turn) {
      const int p = turn / ROW_ATOMS, i = turn % ROW_ATOMS;
      const char* stage = lds + ring.index * BUFFER_BYTES + p * Left::COPY_BYTES;
      u32 left[PARTS][4];
      UNROLL for (u32 r = 0; r < 4 * PARTS; ++r) left[r / 4][r % 4] = converter.pair(stage, i, r / 4, r % 4).words[0];
      // A formula may make anything of the zeros past the end of K, so they go back.
      if (Left::TRANSFORMED && depth < TILE_K) {
        UNROLL for (u32 r = 0; r < 4 * PARTS; ++r) {
          const Pack<u16, 2> pair{{left[r / 4][r % 4]}};
          left[r / 4][r % 4] = pair.first(depth - int(converter.depth(r / 4, r % 4))).words[0];
        }
      }
      UNROLL for (u32 r = 0; r < 4 * PARTS; ++r) hold(left[r / 4][r % 4]);
      wgmma_begin();
      UNROLL for (u32 part = 0; part < PARTS; ++part)
        wgmma(sums[p][i], left[part], Boxes<Right>::descriptor(ring.stage(), p, 0, part * PART_K), 1);
      wgmma_commit();
      wgmma_wait<0>();
      hold(sums[p][i]);
    }
    ring.release();
  }
  ring.pass_turn();
}
