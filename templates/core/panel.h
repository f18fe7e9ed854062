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
