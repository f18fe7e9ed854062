// How a run of neighbouring elements is accessed.
enum Access {
  SAME_VALUE,  // the tensor does not vary along the run
  STRIDED,     // any stride and alignment, and the run may be cut by the tensor's edge
  WIDE,        // contiguous, aligned, and either wholly inside the tensor or wholly outside
};

template <int N, Access ACCESS, class T> DEVICE Pack<T, N> load_run(const T* from, i64 step, int count) {
  if constexpr (ACCESS == SAME_VALUE) return Pack<T, N>::filled(*from);
  else if constexpr (ACCESS == WIDE) return Pack<T, N>::load(from);
  else return Pack<T, N>::gather(from, step, count);
}

// An operand of the epilogue, from the corner of a tile on. Its runs go along the columns.
template <class T, Access ACCESS> struct InputView {
  const T* data;
  i64 row_stride, col_stride;

  DEVICE const T* at(int row, int col) const { return data + row * row_stride + col * col_stride; }
  template <int N> DEVICE Pack<T, N> load(int row, int col, int count) const {
    return load_run<N, ACCESS>(at(row, col), col_stride, count);
  }
};

// An output, likewise.
template <class T, Access ACCESS> struct OutputView {
  T* data;
  i64 row_stride, col_stride;

  DEVICE T* at(int row, int col) const { return data + row * row_stride + col * col_stride; }
  template <int N> DEVICE void store(int row, int col, int count, const Pack<T, N>& values) const {
    if constexpr (ACCESS == WIDE) values.store(at(row, col));
    else values.scatter(at(row, col), col_stride, count);
  }
};

// N neighbouring sums of each product.
template <int N> using Run = Sum[PRODUCTS][N];
