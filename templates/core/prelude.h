using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i32 = int;
using i64 = long long;
using f32 = float;

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "");
  To to;
  MEMCPY(&to, &from, sizeof to);
  return to;
}
template <class T> CONSTEXPR T lesser(T x, T y) { return y < x ? y : x; }
template <class T> CONSTEXPR T greater(T x, T y) { return x < y ? y : x; }
template <class T> CONSTEXPR T ceil_div(T x, T y) { return (x + y - 1) / y; }
