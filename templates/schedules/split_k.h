// Each tile's K is cut into `splits` even runs.
struct Schedule {
  u32 tiles, steps, workers, splits;

  // The worker's `turn`-th piece of work, if it has one. Neighbours take the same run of K, and so share operands.
  DEVICE bool find(u32 worker, u32 turn, Work& work) const {
    const u32 piece = worker + turn * workers, tile = piece % tiles, split = piece / tiles;
    work = {tile, start(split), start(split + 1), int(ATOMIC ? tile : tile * splits + split)};
    return PERSISTENT ? split < splits : turn == 0;
  }
  DEVICE int start(u32 split) const { return split * (steps / splits) + lesser(split, steps % splits); }

  // The `index`-th tile whose sums are in the workspace, with the slots that hold them as `first` and `last`.
  DEVICE Work partial(u32 index) const { return {index, int(index * splits), int((index + 1) * splits), WHOLE}; }
};
