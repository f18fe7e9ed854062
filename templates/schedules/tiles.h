// Each tile is one piece of work.
struct Schedule {
  u32 tiles, steps, workers;

  // The worker's `turn`-th piece of work, if it has one.
  DEVICE bool find(u32 worker, u32 turn, Work& work) const {
    work = {worker + turn * workers, 0, int(steps), WHOLE};
    return PERSISTENT ? work.tile < tiles : turn == 0;
  }
};
