template <class T, int N> DEVICE f32 as_float(const Pack<T, N>& pack, int i) {
  if constexpr (SAME<T, i8>) return widen_byte(pack.words[i / 4], i % 4);
  else return widen(pack[i]);
}

// To the type that the instruction multiplies, which holds every value exactly.
template <class To, class From, int N> DEVICE Pack<To, N> convert(const Pack<From, N>& from) {
  if constexpr (SAME<To, From>) {
    return from;
  } else {
    f32 values[N];
    UNROLL for (int i = 0; i < N; ++i) values[i] = as_float(from, i);
    return narrow_all<To>(values);
  }
}
