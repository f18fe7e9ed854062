// Full rounds of tiles go one to a worker. The K steps of the `shared` tiles that remain are laid end to end and dealt
// out `share` at a time, so every worker ends together. No block ever waits for another.
struct Schedule {
  u32 tiles, steps, workers, shared, share;

  // The worker's `turn`-th piece of work, if it has one. A share is at most a tile's length, so it touches two at most.
  DEVICE bool find(u32 worker, u32 turn, Work& work) const {
    const u32 rounds = (tiles - shared) / workers;
    if (turn < rounds) {
      work = {worker + turn * workers, 0, int(steps), WHOLE};
      return true;
    }
    const u32 index = worker * share / steps + turn - rounds;
    const int first = worker * share - index * steps, last = first + share;
    work = {tiles - shared + index, greater(first, 0), lesser<int>(last, steps), int(ATOMIC ? index : worker + index)};
    return index < shared && last > 0;
  }

  // The `index`-th tile whose sums are in the workspace, with the slots that hold them as `first` and `last`.
  DEVICE Work partial(u32 index) const {
    const u32 first_worker = index * steps / share, last_worker = ((index + 1) * steps - 1) / share;
    return {tiles - shared + index, int(first_worker + index), int(last_worker + index + 1), WHOLE};
  }
};
