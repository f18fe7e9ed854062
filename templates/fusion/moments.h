// What a norm needs of a row: its mean and the mean square about it, or for rmsnorm 0 and the mean square.
struct alignas(8) Statistics { f32 centre, spread; };

// A count, a mean, and the sum of squares about that mean. Two merge without the cancellation of raw sums of squares.
struct Moments {
  f32 count, mean, squares;

  DEVICE Moments merged(const Moments& other) const {
    const f32 total = count + other.count, gap = other.mean - mean, share = other.count / greater(total, 1.0f);
    return {total, mean + gap * share, squares + other.squares + gap * gap * count * share};
  }
  // Over each LANES neighbouring lanes. Both sides of an exchange merge in one order, so all end with the same bits.
  template <int LANES> DEVICE Moments merged_across(u32 lane) const {
    Moments own = *this;
    UNROLL for (u32 reach = 1; reach < LANES; reach *= 2) {
      const Moments other{exchange(own.count, reach), exchange(own.mean, reach), exchange(own.squares, reach)};
      const Moments lower = lane & reach ? other : own, upper = lane & reach ? own : other;
      own = lower.merged(upper);
    }
    return own;
  }
  DEVICE Statistics statistics() const { return {mean, squares / count}; }
};

// One lane's values, summed about the first of them, which keeps a large mean from swamping the variance.
struct Tally {
  f32 count = 0, shift = 0, sum = 0, squares = 0;

  DEVICE void add(f32 x, bool inside, bool may_be_first) {
    if (CENTRED && may_be_first && inside && count == 0) shift = x;
    const f32 gap = inside ? x - shift : 0;
    count += inside;
    sum += gap;
    squares += gap * gap;
  }
  DEVICE Moments moments() const {
    const f32 mean = CENTRED ? sum / greater(count, 1.0f) : 0;
    return {count, shift + mean, CENTRED ? greater(squares - sum * mean, 0.0f) : squares};
  }
};
