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

// A, B or an operand of their formulas, as the main loop sees it: `rows` rows, each running along K.
template <class T> struct Panel {
  const T* data;
  i64 row_stride, k_stride;
  int rows;

  // N elements from (row, k) on, where K has `depth` more to go. What lies outside is not read.
  template <int N, bool ALONG_K, Access ACCESS> DEVICE Pack<T, N> load(int row, i64 k, int depth) const {
    const int count = ALONG_K ? (row < rows ? depth : 0) : (depth > 0 ? rows - row : 0);
    if (ACCESS != STRIDED && count <= 0) return {};
    return load_run<N, ACCESS>(data + row * row_stride + k * k_stride, ALONG_K ? k_stride : row_stride, count);
  }
};

// An output or an operand of the epilogue, from the corner of a tile on. Its runs go along the columns.
template <class T, Access ACCESS> struct View {
  T* data;
  i64 row_stride, col_stride;

  DEVICE T* at(int row, int col) const { return data + row * row_stride + col * col_stride; }
  template <int N> DEVICE Pack<T, N> load(int row, int col, int count) const {
    return load_run<N, ACCESS>(at(row, col), col_stride, count);
  }
  template <int N> DEVICE void store(int row, int col, int count, const Pack<T, N>& values) const {
    if constexpr (ACCESS == WIDE) values.store(at(row, col));
    else values.scatter(at(row, col), col_stride, count);
  }
};

// N neighbouring sums of each product.
template <int N> using Run = Sum[PRODUCTS][N];
