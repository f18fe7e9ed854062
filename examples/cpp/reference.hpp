// Inputs, and the loop on the CPU against which results are checked.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <random>
#include <vector>

using Half = std::uint16_t;  // the bits of an f16

inline double to_double(Half bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? NAN
                      : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                     : std::ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

// Of either sign, and from 1/16 up to 1 in size.
inline std::vector<Half> random_matrix(int64_t rows, int64_t cols) {
  static std::mt19937 generator(1);
  std::vector<Half> matrix(rows * cols);
  for (Half& element : matrix) {
    const auto bits = generator();
    element = static_cast<Half>((bits & 0x8000) | ((11 << 10) + (bits & 0xFFF)));
  }
  return matrix;
}

// Whether out[m, n] is epilogue(a[m, k] w[n, k]^T), to within f16's rounding.
template <class Epilogue>
bool is_right(const std::vector<Half>& a, const std::vector<Half>& w, const std::vector<Half>& out, int64_t m,
              int64_t n, int64_t k, Epilogue epilogue) {
  std::vector<double> left, right;
  for (Half element : a) left.push_back(to_double(element));
  for (Half element : w) right.push_back(to_double(element));
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t col = 0; col < n; ++col) {
      double sum = 0;
      for (int64_t at = 0; at < k; ++at) sum += left[row * k + at] * right[col * k + at];
      const double expected = epilogue(sum), found = to_double(out[row * n + col]);
      if (std::fabs(found - expected) <= 2e-3 * (1 + std::fabs(expected))) continue;
      std::printf("wrong at [%ld, %ld]: %g in place of %g\n", long(row), long(col), found, expected);
      return false;
    }
  }
  return true;
}
