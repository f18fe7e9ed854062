// A or B as the main loop sees it: `rows` rows, each running along K.
template <class T> struct Panel {
  const T* data;
  i64 row_stride, k_stride;
  int rows;
};

// An output or an operand of the epilogue, from the corner of a tile on. A stride of 0 broadcasts.
// Where WIDE, a run of columns is contiguous, aligned, and either wholly inside the tensor or wholly outside.
template <class T, bool WIDE> struct View {
  T* data;
  i64 row_stride, col_stride;

  DEVICE T* at(int row, int col) const { return data + row * row_stride + col * col_stride; }
  template <int N> DEVICE Pack<T, N> load(int row, int col, int count) const {
    if constexpr (WIDE) return Pack<T, N>::load(at(row, col));
    else return Pack<T, N>::gather(at(row, col), col_stride, count);
  }
  template <int N> DEVICE void store(int row, int col, int count, const Pack<T, N>& values) const {
    if constexpr (WIDE) values.store(at(row, col));
    else values.scatter(at(row, col), col_stride, count);
  }
};
