// The ring of stages, and one side's place in it. The producer waits for `empty`, and consumers for `full`.
struct Ring {
  u32 base, index = 0, phase = 0;

  DEVICE Barrier barrier(u32 number) const { return {base + BARRIER_OFFSET + 8 * number}; }
  DEVICE Barrier turn_of(u32 consumer) const { return barrier(2 * STAGES + consumer); }
  DEVICE Barrier full() const { return barrier(index); }
  DEVICE Barrier empty() const { return barrier(STAGES + index); }
  DEVICE u32 stage() const { return base + index * BUFFER_BYTES; }

  // A phase's parity cannot tell the next fill from the one before last. That matters only where a consumer has skipped
  // stages that nobody has yet seen filled, and then it first makes sure that the last fill has been used.
  DEVICE void wait_until_full() const {
    if constexpr (SKIPS_UNSEEN) empty().wait(phase ^ 1);
    full().wait(phase);
  }
  DEVICE void advance() {
    if (++index == STAGES) index = 0, phase ^= 1;
  }
  // Other blocks' last releases may be on their way even after a cluster barrier, and one that reaches a block that has
  // ended is a fault. So the producer stays until every stage has been freed.
  DEVICE void drain() {
    for (int stage = 0; stage < STAGES; ++stage, advance()) empty().wait(phase ^ 1);
  }
  DEVICE void skip(u32 steps) {
    phase ^= (index + steps) / STAGES % 2;
    index = (index + steps) % STAGES;
  }
  // In ping-pong, the two consumers take tiles in turn: one stores its tile while the other has the tensor cores.
  DEVICE void pass_turn() const {
    if constexpr (PINGPONG) turn_of(1 - thread_id() / 128).arrive();
  }
  // Tells every producer that writes to this stage that the caller, a warpgroup or a warp, has done with it.
  DEVICE void release() const {
    if constexpr (RELEASERS == WAVE) sync_wave();
    const u32 member = thread_id() % RELEASERS;
    if (member < CLUSTER) empty().arrive_at(member);
  }
};
