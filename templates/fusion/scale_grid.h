// The scales of A or of B, one for each BLOCK rows and SCALE_K steps of K. Where UNIFORM, a tile's rows share one.
template <int BLOCK, bool UNIFORM> struct ScaleGrid {
  static constexpr bool IS_UNIFORM = UNIFORM;
  const f32* data;
  i64 row_stride, k_stride;
  u32 offset;  // of the tile's first row in its block
  int rows;

  DEVICE f32 at(int row, int step) const { return *address(row, step); }
  DEVICE const f32* address(int row, int step) const {
    const u32 block = UNIFORM ? 0 : (offset + lesser(row, rows - 1)) / BLOCK;
    return data + block * row_stride + u32(step) / (SCALE_K / TILE_K) * k_stride;
  }
};
