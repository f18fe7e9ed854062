// A place in the K loop. K is walked backwards, so the one tile that can be ragged comes first and only it is masked.
template <class T> struct Cursor {
  Panel<T> panel;
  int depth;  // of the first tile

  DEVICE Cursor(Panel<T> whole, i64 k, int last_step) : panel(whole) {
    panel.data += i64(last_step) * TILE_K * panel.k_stride;
    depth = lesser<i64>(k - i64(last_step) * TILE_K, TILE_K);
  }
  DEVICE void advance(bool move = true) { panel.data -= move ? TILE_K * panel.k_stride : 0; }

  // The address of SPAN rows from `row` on. Rows past the edge give sums that are never stored, so any row will do.
  // A shared base and a 32-bit offset are what the hardware adds for free, if the compiler does not widen it early.
  template <int SPAN> DEVICE u32 offset(u32 row, u32 k) const {
    return (lesser<u32>(row, panel.rows - SPAN) * u32(panel.row_stride) + k * u32(panel.k_stride)) * sizeof(T);
  }
  DEVICE const char* at(u32& offset) const {
    HIDE(offset);
    return (const char*)panel.data + offset;
  }

  // N elements from (row, k) on, along K or else along the rows, with zeros past the end of K.
  template <int N, bool K_MAJOR, bool FIRST> DEVICE Pack<T, N> load(int row, int k, u32& offset) const {
    const int depth_left = (FIRST ? depth : TILE_K) - k;
    if constexpr (ALIGNED_INPUTS) {
      return !FIRST || depth_left > 0 ? Pack<T, N>::load(at(offset)) : Pack<T, N>{};
    } else {
      const int rows_left = panel.rows - row;
      const int count = K_MAJOR ? (rows_left > 0 ? depth_left : 0) : (depth_left > 0 ? rows_left : 0);
      const T* from = panel.data + row * panel.row_stride + k * panel.k_stride;
      return Pack<T, N>::gather(from, K_MAJOR ? panel.k_stride : panel.row_stride, count);
    }
  }
};

// Element `i` of as many packs as fill a register.
template <class T, int N> DEVICE u32 column(const Pack<T, N>* packs, u32 i) {
  const auto word = [&](int pack) { return u32(packs[pack].words[i * sizeof(T) / 4]); };
  const auto halves = [](u32 x, u32 y, u32 half) { return pick_bytes(x, y, 2 * half, 2 * half + 1, 2 * half + 4, 2 * half + 5); };
  if constexpr (sizeof(T) == 4) {
    return word(0);
  } else if constexpr (sizeof(T) == 2) {
    return halves(word(0), word(1), i % 2);
  } else {
    // Zipping two columns at a time lets neighbouring calls share the first round.
    const u32 even = i % 4 / 2 * 2;
    const auto zip = [&](int pack) { return pick_bytes(word(pack), word(pack + 1), even, even + 4, even + 1, even + 5); };
    return halves(zip(0), zip(2), i % 2);
  }
}

// Carries one operand's K tiles from global memory, through registers, to LDS. Every global load is 16 bytes wide: an
// operand that does not run along K is loaded along its rows and transposed in registers.
template <class Side> struct Loader {
  using Stored = typename Side::Stored;
  using Element = typename Side::Element;
  static constexpr u32 SPAN = Side::SPAN, DEPTH = Side::DEPTH, ABREAST = Side::ABREAST, ALONG_K = TILE_K / DEPTH;
  static constexpr u32 PIECES = Side::EXTENT / SPAN * ALONG_K, PASSES = ceil_div<u32>(PIECES, LOADERS);
  static constexpr u32 WIDTH = 16 / sizeof(Stored), LOADS = SPAN * DEPTH / WIDTH;
  static constexpr u32 WRITE = STACKED ? 1 : lesser<u32>(DEPTH, 16 / sizeof(Element));
  static constexpr int GLOBAL_LOADS = PASSES * LOADS, LDS_WRITES = PASSES * SPAN * DEPTH / WRITE;

  Cursor<Stored> cursor;
  u32 thread, offsets[PASSES][LOADS];
  Pack<Stored, WIDTH> held[PASSES][LOADS];

  // A piece's number is a sum of a thread's part and a pass's, and so are its row and its k.
  static DEVICE u32 row_of(u32 piece) { return (piece % ABREAST + piece / (ABREAST * ALONG_K) * ABREAST) * SPAN; }
  static DEVICE u32 k_of(u32 piece) { return piece / ABREAST % ALONG_K * DEPTH; }
  DEVICE u32 row(u32 pass) const { return row_of(thread) + row_of(pass * LOADERS); }
  DEVICE u32 k(u32 pass) const { return k_of(thread) + k_of(pass * LOADERS); }
  DEVICE bool has(u32 pass) const { return (pass + 1) * LOADERS <= PIECES || pass * LOADERS + thread < PIECES; }

  DEVICE Loader(Cursor<Stored> start, u32 id) : cursor(start), thread(id) {
    PIN(thread);
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass)
      UNROLL for (u32 i = 0; i < LOADS; ++i) offsets[pass][i] = cursor.template offset<SPAN>(row(pass), k(pass) + i);
  }

  template <bool FIRST> DEVICE void fetch() {
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass)
      UNROLL for (u32 i = 0; i < LOADS; ++i)
        held[pass][i] = cursor.template load<WIDTH, Side::K_MAJOR, FIRST>(row(pass), k(pass) + i, offsets[pass][i]);
  }

  DEVICE void stash(char* buffer) const {
    u32 first_row = row_of(thread);
    if constexpr (SPAN == 16) PIN(first_row);  // sixteen swizzled addresses are cheaper to work out than to keep
    UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
      if (!has(pass)) continue;
      const auto place = [&](u32 r, u32 depth) {
        return buffer + lds_offset<Side>(first_row / SPAN * SPAN, row_of(pass * LOADERS) + r, (k(pass) + depth) * sizeof(Element));
      };
      Pack<Element, WIDTH> ready[LOADS];
      UNROLL for (u32 i = 0; i < LOADS; ++i) ready[i] = convert<Element>(held[pass][i]);
      if constexpr (STACKED && !Side::K_MAJOR) {
        ready[0].store(place(0, 0));
      } else {
        UNROLL for (u32 r = 0; r < SPAN; ++r)
          UNROLL for (u32 first = 0; first < DEPTH; first += WRITE) {
            Pack<Element, WRITE> run{};
            if constexpr (Side::K_MAJOR) {
              UNROLL for (int w = 0; w < run.WORDS; ++w) run.words[w] = ready[0].words[first / WRITE * run.WORDS + w];
            } else {
              UNROLL for (int w = 0; w < run.WORDS; ++w) run.words[w] = column(ready + first + w * 4 / run.SIZE, r);
            }
            run.store(place(r, first));
          }
      }
    }
  }
};

// The loaders of both operands, moved in step.
template <class First, class Second> struct Both {
  First left;
  Second right;

  DEVICE Both(const Tile& tile, int last_step, u32 thread)
      : left({tile.left, tile.k, last_step}, thread), right({tile.right, tile.k, last_step}, thread) {}
  DEVICE void fetch_first() {
    left.template fetch<true>();
    right.template fetch<true>();
  }
  DEVICE void advance(bool move = true) {
    left.cursor.advance(move);
    right.cursor.advance(move);
  }
  DEVICE void fetch_next(bool move = true) {
    advance(move);
    left.template fetch<false>();
    right.template fetch<false>();
  }
  DEVICE void stash(char* buffer) {
    left.stash(buffer);
    right.stash(buffer);
  }
};
using Loaders = Both<Loader<Left>, Loader<Right>>;
